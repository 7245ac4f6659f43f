// The dialog in which zones and lines are outlined on a camera's picture.

import { showCaptions } from "./captions.js";
import { shapeLines } from "./config.js";
import { fromTemplate, setText, syncChildren } from "./dom.js";
import * as drafts from "./draft.js";
import { watch } from "./pictures.js";
import { inFractions, isCrossed, whatIsMissing, withPoint } from "./shapes.js";
import { captionOf, COLORS, drawSketch } from "./sketch.js";

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const KEY_STEPS_ACROSS = 50;

const dialog = document.getElementById("outline");
const board = dialog.querySelector(".board");
const output = dialog.querySelector("textarea");
const control = (name) => dialog.querySelector(`[name=${name}]`);

let camera = null;
let config = null;
let isGone = false; // whether a reload has removed the camera
let draft = null;
let earlierDrafts = [];
let cursor = null; // where the keyboard would put the next point, in the source's pixels

export function openOutline(chosen, itsConfig) {
  [camera, config, isGone] = [chosen, itsConfig, false];
  [draft, earlierDrafts, cursor] = [drafts.emptyDraft(camera.regions), [], null];
  setText(dialog, "h2", `Outline on ${camera.name}`);
  const backdrop = board.querySelector(".backdrop");
  backdrop.getContext("2d").clearRect(0, 0, backdrop.width, backdrop.height);
  watch(backdrop, camera.name);
  dialog.showModal();
  board.focus();
  render();
}

/** Keep the dialog up to date with the config, so that its lines never undo a reload. */
export function followCameras(cameras) {
  if (!dialog.open) return;
  const latest = cameras.find(({ name }) => name === camera.name);
  isGone = !latest;
  if (latest) camera = { ...latest, size: latest.size ?? camera.size };
  draft = drafts.afterReload(draft, camera.regions);
  render();
}

function change(next) {
  earlierDrafts.push(draft);
  draft = next;
  render();
}

function undo() {
  draft = drafts.afterReload(earlierDrafts.pop() ?? draft, camera.regions);
  render();
}

/** Add a point in pixels or, if the camera may restart with another size, in fractions. */
function addPoint(pixel) {
  const fractions = pixel.map((number, axis) => Number((number / camera.size[axis]).toFixed(4)));
  const first = draft.hand.points[0];
  const isInFractions = first ? draft.hand.isInFractions : camera.has_changed_size;
  const points = withPoint(draft.hand, isInFractions ? fractions : pixel);
  if (points !== draft.hand.points) change(drafts.withHand(draft, { points, isInFractions }));
}

function nearestPixel(point) {
  return point.map((number, axis) => Math.min(Math.max(Math.round(number), 0), camera.size[axis]));
}

function render() {
  if (!dialog.open) return;
  const { hand } = draft;
  const missing = whatIsMissing(hand);
  const finished = drafts.finishedShapes(draft, camera.regions);
  const lines = shapeLines(config.format, drafts.allShapes(draft, camera.regions));
  if (output.value !== lines) {
    output.value = lines;
    setText(dialog, "[name=copy]", "Copy");
  }
  setText(dialog, ".destination", `For ${camera.name} in ${config.name}, in place of its zones and lines`);
  setText(dialog, ".hint", hint(finished, missing)).classList.toggle("bad", isCrossed(hand));
  dialog.querySelector(`[name=kind][value=${hand.kind}]`).checked = true;
  if (control("name").value.trim() !== hand.name) control("name").value = hand.name;
  control("copy").disabled = Boolean(missing && hand.points.length);
  control("undo").disabled = !earlierDrafts.length;
  control("another").disabled = Boolean(missing);
  syncChildren(dialog.querySelector(".shapes"), finished, {
    key: ({ name }) => name,
    create: createChip,
    update: () => {},
  });
  drawShapes(missing ? finished : finished.filter(({ name }) => name !== hand.name));
}

function hint(finished, missing) {
  const { kind, name } = draft.hand;
  if (isGone) return "The config no longer has this camera.";
  if (missing) return missing;
  if (finished.some((shape) => shape.name === name)) return `This replaces “${name}”.`;
  const advice = kind === "lines" ? "The arrow points the way “in”." : "You may add more corners.";
  return `${advice} Paste the lines into the config, then send the server SIGHUP.`;
}

function createChip({ name }) {
  const chip = fromTemplate("shape-chip");
  setText(chip, "span", name);
  chip.querySelector("button").ariaLabel = `Remove ${name}`;
  chip.querySelector("button").onclick = () => {
    change(drafts.removeShape(draft, name));
    board.focus({ preventScroll: true });
  };
  return chip;
}

function drawShapes(finished) {
  const { size } = camera;
  const isNew = (shape) => draft.added.some(({ name }) => name === shape.name);
  const styled = (shape, color) => ({ ...inFractions(shape, size), color });
  const others = finished.map((shape) => styled(shape, isNew(shape) ? COLORS.new : COLORS.saved));
  const hand = styled(draft.hand, isCrossed(draft.hand) ? COLORS.wrong : COLORS.new);
  const cross = cursor?.map((number, axis) => number / size[axis]);
  board.style.setProperty("--shape", size[0] / size[1]);
  drawSketch(board.querySelector(".sketch"), [...others, { ...hand, hasHandles: true }], cross);
  showCaptions(board.querySelector(".captions"), others.map(captionOf));
}

function copy() {
  // Unlike navigator.clipboard, this also works on a page that came over plain HTTP.
  output.select();
  const isCopied = document.execCommand("copy");
  setText(dialog, "[name=copy]", isCopied ? "Copied" : "Selected: now copy it yourself");
}

board.onclick = (event) => {
  const { left, top, width, height } = board.getBoundingClientRect();
  const shares = [(event.clientX - left) / width, (event.clientY - top) / height];
  cursor = null;
  addPoint(nearestPixel(shares.map((share, axis) => share * camera.size[axis])));
};

board.onkeydown = (event) => {
  const last = inFractions(draft.hand, camera.size).points.at(-1) ?? [0.5, 0.5];
  const from = cursor ?? nearestPixel(last.map((share, axis) => share * camera.size[axis]));
  if (event.key in ARROWS) {
    const step = event.shiftKey ? 1 : Math.ceil(camera.size[0] / KEY_STEPS_ACROSS);
    cursor = nearestPixel(from.map((number, axis) => number + step * ARROWS[event.key][axis]));
    render();
  } else if (event.key === "Enter" || event.key === " ") {
    cursor = from;
    addPoint(cursor);
  } else if (event.key === "Backspace") {
    undo();
  } else {
    return;
  }
  event.preventDefault();
};

control("another").onclick = () => {
  change(drafts.startShape(draft, draft.hand.kind, camera.regions));
  board.focus();
};
control("name").oninput = ({ target }) => {
  draft = drafts.withHand(draft, { name: target.value.trim(), isNamedByUser: true });
  render();
};
dialog.querySelector(".choice").onchange = ({ target }) => {
  change(drafts.startShape(draft, target.value, camera.regions));
};
control("undo").onclick = undo;
control("copy").onclick = copy;
new ResizeObserver(render).observe(board);
