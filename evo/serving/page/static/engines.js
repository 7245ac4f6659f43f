// The card of each engine.

import { showChart } from "./chart.js";
import { fromTemplate, setText, syncChildren } from "./dom.js";
import { counted, formatDuration, formatMoment, formatNumber, formatRate } from "./format.js";
import { acceptPhotos } from "./photo.js";

export function showEngines(engines, sampleSeconds) {
  syncChildren(document.getElementById("engines"), engines, {
    key: (engine) => engine.name,
    create: createCard,
    update: (card, engine) => updateCard(card, engine, sampleSeconds),
  });
}

function createCard(engine) {
  const card = fromTemplate("engine-card");
  setText(card, "h3", engine.name);
  acceptPhotos(card, engine.name);
  return card;
}

function updateCard(card, engine, sampleSeconds) {
  setText(card, ".model", engine.model);
  setText(card, ".since", `Totals since ${formatMoment(engine.since)}`);
  syncChildren(card.querySelector(".troubles"), Object.entries(engine.troubles), {
    key: ([kind]) => kind,
    create: () => fromTemplate("trouble-row"),
    update: updateTrouble,
  });
  setText(card, ".device-string", engine.device_string);
  setText(card, ".run-mode", engine.run_mode);
  card.querySelector(".drop").hidden = !engine.takes_images;
  card.querySelector(".tensors-only").hidden = engine.takes_images;
  showChart(card.querySelector(".rate"), engine.rates, sampleSeconds, formatRate);
  showChart(card.querySelector(".latency"), engine.latencies, sampleSeconds, formatDuration);
  syncChildren(card.querySelector(".devices"), engine.devices, {
    key: (device) => device.name,
    create: () => fromTemplate("device-row"),
    update: updateDevice,
  });
}

function updateTrouble(row, [kind, { count, cause, at }]) {
  setText(row, ".badge", `${formatNumber(count)} ${kind}`).dataset.tone = kind === "failed" ? "bad" : "warn";
  setText(row, "time", `last at ${formatMoment(at, true)}`);
  setText(row, ".cause", cause);
}

/** Return a device's measured rate and time for a frame and, if it is simulated, its modelled time. */
function describePace({ rate, latency, simulated, modelled }) {
  const measured = simulated ? "on this host" : "a frame";
  const figures = [
    rate && formatRate(rate),
    latency ? `${formatDuration(latency)} ${measured}` : "idle",
    modelled && `${formatDuration(modelled)} modelled`,
  ];
  return figures.filter(Boolean).join(" · ");
}

function updateDevice(row, device) {
  const errors = device.errors ? `, ${counted(device.errors, "error")}` : "";
  setText(row, ".name", device.name);
  setText(row, ".details", `${device.precision} · ${counted(device.streams, "stream")}`);
  setText(row, ".pace", describePace(device));
  setText(row, ".frames", counted(device.frames, "frame") + errors);
  row.querySelector(".simulated").hidden = !device.simulated;
  row.querySelector(".failing").hidden = !device.failing;
  row.querySelector(".set-aside").hidden = !device.set_aside;
}
