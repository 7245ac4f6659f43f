// The card of each camera.

import { showCaptions } from "./captions.js";
import { fromTemplate, setText, syncChildren } from "./dom.js";
import { formatMoment, formatNumber, formatRate } from "./format.js";
import { openOutline } from "./outline.js";
import { watch } from "./pictures.js";
import { inFractions } from "./shapes.js";
import { captionOf, COLORS, drawSketch } from "./sketch.js";
import { describeToday } from "./today.js";

const STATES = {
  up: { badge: "Live", tone: "good" },
  starting: { badge: "Starting", tone: "warn", headline: "Waiting for the first picture" },
  down: { badge: "Down", tone: "bad", headline: "This camera is down" },
  ended: { badge: "Ended", tone: "", headline: "This source has ended" },
};

const overlays = new WeakMap(); // each card's zones and lines, and its latest picture's captions

export function showCameras(state) {
  syncChildren(document.getElementById("cameras"), state.cameras, {
    key: (camera) => camera.name,
    create: createCard,
    update: (card, camera) => updateCard(card, camera, state),
  });
}

function createCard(camera) {
  const card = fromTemplate("camera-card");
  setText(card, "h3", camera.name);
  card.querySelector(".outline").ariaLabel = `Zones and lines of ${camera.name}`;
  overlays.set(card, { shapes: [], captions: [] });
  watch(card.querySelector(".backdrop"), camera.name, (captions) => showOverlay(card, { captions }));
  new ResizeObserver(() => showOverlay(card, { shapes: overlays.get(card).shapes })).observe(card);
  return card;
}

function showOverlay(card, changes) {
  const { shapes, captions } = Object.assign(overlays.get(card), changes);
  if (changes.shapes) drawSketch(card.querySelector(".sketch"), shapes);
  showCaptions(card.querySelector(".captions"), [...captions, ...shapes.map(captionOf)]);
}

function updateCard(card, camera, { config, today }) {
  const { badge, tone, headline } = STATES[camera.state];
  const { size, regions, dropped } = camera;
  setText(card, ".status", badge).dataset.tone = tone;
  card.querySelector(".message").hidden = !headline;
  setText(card, ".message strong", headline ?? "");
  setText(card, ".message .cause", camera.problem ?? "");
  card.querySelector(".message .advice").hidden = !camera.has_given_up;

  card.querySelector(".outline").disabled = !size;
  for (const opener of card.querySelectorAll(".picture, .outline")) {
    opener.onclick = size && (() => openOutline(camera, config));
  }
  if (size) {
    card.querySelector(".view").style.setProperty("--shape", size[0] / size[1]);
    const shapes = regions.map((region) => ({ ...inFractions(region, size), color: COLORS.saved }));
    showOverlay(card, { shapes });
  }

  const figures = [
    camera.state === "up" && formatRate(camera.rate),
    dropped && `${formatNumber(dropped)} dropped since ${formatMoment(camera.since)}`,
    size?.join("×"),
    `engine ${camera.engine}`,
  ];
  setText(card, ".figures", figures.filter(Boolean).join(" · "));
  syncChildren(card.querySelector(".counts"), regions, {
    key: (region) => region.name,
    create: () => fromTemplate("count-row"),
    update: (row, region) => updateCount(row, camera, region, today),
  });
}

function updateCount(row, camera, region, today) {
  const counts = [
    region.kind === "zones" && camera.state === "up" && `${region.inside} inside now`,
    today && describeToday(today, camera, region),
  ];
  setText(row, ".name", region.name);
  setText(row, ".value", counts.filter(Boolean).join(", "));
}
