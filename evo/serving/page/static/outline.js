// The dialog in which zones and lines are outlined on a camera's picture.

import { setText } from "./dom.js";
import { watch } from "./pictures.js";
import { unusedName, whatIsMissing, withPoint, withShape } from "./shapes.js";
import { drawSketch } from "./sketch.js";
import { configLines } from "./toml.js";

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const KEY_STEPS_ACROSS = 50;

const dialog = document.getElementById("outline");
const board = dialog.querySelector(".board");
const output = dialog.querySelector("textarea");
const control = (name) => dialog.querySelector(`[name=${name}]`);

let camera = null;
let finished = []; // the new shapes before the one in hand
let points = []; // of the one in hand, in the source's pixels
let cursor = null; // where the keyboard would put the next point

export function openOutline(chosen) {
  camera = chosen;
  finished = [];
  cursor = null;
  setText(dialog, "h2", `Outline on ${camera.name}`);
  board.style.setProperty("--shape", camera.size[0] / camera.size[1]);
  const backdrop = board.querySelector(".backdrop");
  backdrop.getContext("2d").clearRect(0, 0, backdrop.width, backdrop.height);
  watch(backdrop, camera.name);
  dialog.showModal();
  board.focus();
  startShape();
}

function shapeInHand() {
  const kind = dialog.querySelector("[name=kind]:checked").value;
  return { kind, name: control("name").value.trim(), points };
}

/** Return a new shape in pixels or, if the camera may restart with another size, in fractions. */
function forConfig(shape) {
  if (!camera.has_changed_size) return shape;
  const toFractions = (point) => point.map((number, axis) => number / camera.size[axis]);
  return { ...shape, points: shape.points.map(toFractions) };
}

/** Return the camera's own zones and lines, and the finished new ones. */
function earlierShapes() {
  return finished.map(forConfig).reduce(withShape, camera.regions);
}

function startShape() {
  points = [];
  control("name").value = unusedName(shapeInHand().kind, earlierShapes());
  render();
}

function changeKind() {
  const { kind, name } = shapeInHand();
  if (kind === "lines") points = points.slice(0, 2);
  const wasSuggested = name === unusedName(kind === "zones" ? "lines" : "zones", earlierShapes());
  if (wasSuggested) control("name").value = unusedName(kind, earlierShapes());
  render();
}

function addPoint(point) {
  points = withPoint(shapeInHand(), point);
  render();
}

function removePoint() {
  points = points.slice(0, -1);
  render();
}

function nearestPixel(point) {
  return point.map((number, axis) => Math.min(Math.max(Math.round(number), 0), camera.size[axis]));
}

function render() {
  if (!dialog.open) return;
  const shape = shapeInHand();
  const missing = whatIsMissing(shape);
  const shapes = missing ? earlierShapes() : withShape(earlierShapes(), forConfig(shape));
  output.value = missing && !finished.length ? "" : configLines(camera.name, shapes);
  setText(dialog, ".hint", missing ?? describe(shape));
  setText(dialog, "[name=copy]", "Copy").disabled = !output.value;
  control("undo").disabled = !points.length;
  control("another").disabled = Boolean(missing);
  drawSketch(board.querySelector(".sketch"), camera.size, [...finished, shape], cursor);
}

function describe({ kind, name }) {
  if (earlierShapes().some((shape) => shape.name === name)) return `This replaces “${name}”.`;
  const advice = kind === "lines" ? "The arrow points the way “in”." : "You may add more corners.";
  return `${advice} Paste the lines into the config, then send the server SIGHUP.`;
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
  const from = cursor ?? points.at(-1) ?? nearestPixel(camera.size.map((side) => side / 2));
  if (event.key in ARROWS) {
    const step = event.shiftKey ? 1 : Math.ceil(camera.size[0] / KEY_STEPS_ACROSS);
    cursor = nearestPixel(from.map((number, axis) => number + step * ARROWS[event.key][axis]));
    render();
  } else if (event.key === "Enter" || event.key === " ") {
    cursor = from;
    addPoint(cursor);
  } else if (event.key === "Backspace") {
    removePoint();
  } else {
    return;
  }
  event.preventDefault();
};

control("another").onclick = () => {
  finished = withShape(finished, shapeInHand());
  board.focus();
  startShape();
};
control("undo").onclick = removePoint;
control("copy").onclick = copy;
control("name").oninput = render;
dialog.querySelector(".choice").onchange = changeKind;
new ResizeObserver(render).observe(board);
