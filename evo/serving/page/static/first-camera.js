// The advice for a server that has no camera yet.

import { request } from "./api.js";
import { firstCameraLines } from "./config.js";
import { setText } from "./dom.js";

const card = document.getElementById("no-cameras");
const source = card.querySelector("input");
let state = null;
let engineTable = null; // for a model that is served without a config

export async function showFirstCamera(latest) {
  state = latest;
  card.hidden = state.cameras.length > 0;
  if (card.hidden || state.config) engineTable = null;
  else engineTable ??= await (await request("page/config")).json();
  render();
}

function render() {
  const { config, engines } = state;
  const engine = engines.find((each) => each.is_detector) ?? engines.find((each) => each.takes_images);
  card.querySelector(".example").hidden = !engine;
  card.querySelector(".no-engine").hidden = Boolean(engine);
  if (!engine) return;
  const address = source.value.trim() || source.placeholder;
  const lines = firstCameraLines(config?.format ?? "TOML", address, engine.name);
  const place = config?.format === "JSON" ? "after the first { of" : "to";
  const steps = config
    ? `Add these lines ${place} ${config.name}, and send the server SIGHUP.`
    : "Save this as site.toml, and restart the server with: evo serve --config site.toml";
  setText(card, ".steps", steps);
  setText(card, "pre", config ? lines : `${engineTable}\n${lines}`);
}

source.oninput = render;
