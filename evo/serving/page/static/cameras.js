// The card of each camera, and the advice for a server that has none.

import { fromTemplate, setText, syncChildren } from "./dom.js";
import { counted, formatRate } from "./format.js";
import { openOutline } from "./outline.js";
import { watch } from "./pictures.js";
import { tomlString } from "./toml.js";

const STATES = {
  up: { badge: "Live", tone: "good" },
  starting: { badge: "Starting", tone: "warn", headline: "Waiting for the first picture" },
  down: { badge: "Down", tone: "bad", headline: "This camera is down" },
  ended: { badge: "Ended", tone: "", headline: "This source has ended" },
};

export function showCameras(cameras, engines) {
  syncChildren(document.getElementById("cameras"), cameras, {
    key: (camera) => camera.name,
    create: createCard,
    update: updateCard,
  });
  document.getElementById("no-cameras").hidden = cameras.length > 0;
  setText(document, "#no-cameras pre", exampleConfig(engines[0]));
}

function createCard(camera) {
  const card = fromTemplate("camera-card");
  setText(card, "h3", camera.name);
  card.querySelector(".picture").ariaLabel = `Outline a zone or a line on ${camera.name}`;
  watch(card.querySelector("canvas"), camera.name);
  return card;
}

function updateCard(card, camera) {
  const { badge, tone, headline } = STATES[camera.state];
  setText(card, ".status", badge).dataset.tone = tone;
  card.querySelector(".message").hidden = !headline;
  setText(card, ".message strong", headline ?? "");
  setText(card, ".message .cause", camera.problem ?? "");
  card.querySelector(".message .advice").hidden = !camera.has_given_up;

  const picture = card.querySelector(".picture");
  picture.disabled = !camera.size;
  picture.onclick = () => openOutline(camera);

  const figures = [
    camera.state === "up" && formatRate(camera.rate),
    `${camera.dropped.toLocaleString("en")} dropped`,
    camera.size?.join("×"),
    `engine ${camera.engine}`,
  ];
  setText(card, ".figures", figures.filter(Boolean).join(" · "));
  syncChildren(card.querySelector(".counts"), camera.regions, {
    key: (region) => region.name,
    create: () => fromTemplate("count-row"),
    update: updateCount,
  });
}

function updateCount(row, { name, kind, counts }) {
  const value =
    kind === "zones"
      ? `${counts.enter - counts.leave} inside, ${counted(counts.enter, "visit")}`
      : `${counts.in} in, ${counts.out} out`;
  setText(row, ".name", name);
  setText(row, ".value", value);
}

function exampleConfig(engine) {
  return [
    "[cameras.door]",
    'source = "rtsp://user:${DOOR_PASSWORD}@192.0.2.10/live"  # or a video, or 0 for a webcam',
    `engine = ${tomlString(engine?.name ?? "main")}`,
  ].join("\n");
}
