// The stored events, newest first, with their filters and their snapshots.

import { Refusal, request, TIMEZONE } from "./api.js";
import { fromTemplate, paint, setText, syncChildren } from "./dom.js";
import { formatDuration, formatMoment } from "./format.js";

const THUMBNAIL_WIDTH = 192;
const DAY_MS = 86_400_000;

const section = document.getElementById("event-section");
const filters = section.querySelector("form");
const older = section.querySelector("[name=older]");
const dialog = document.getElementById("snapshot");

let store = {}; // its identity and last seq, when the list was last brought up to date
let list = emptyList();
let regionNames = () => [];

// A snapshot is fetched only once its row can be seen.
const thumbnails = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    thumbnails.unobserve(target);
    const size = { resizeWidth: THUMBNAIL_WIDTH, resizeQuality: "medium" };
    paintSnapshot(target, target.dataset.seq, size).catch(() => (target.parentElement.hidden = true));
  }
});

export async function showHistory(state) {
  const { cameras } = state;
  section.hidden = !cameras.length && !state.store.last_seq;
  regionNames = (camera) =>
    cameras.filter(({ name }) => !camera || name === camera).flatMap(({ regions }) => regions);
  offerChoices("camera", cameras);
  offerChoices("name", regionNames(filters.elements.camera.value));
  if (state.store.identity !== store.identity) list = emptyList();
  else if (state.store.last_seq === store.last_seq && !list.problem) return;
  store = state.store;
  await load(addNewest);
}

function emptyList() {
  return { events: [], more: false, problem: "" };
}

/** Give a filter an option for each name. The one that is chosen stays, even if it is gone. */
function offerChoices(filter, items) {
  const select = filters.elements[filter];
  const names = new Set(["", ...items.map(({ name }) => name), select.value]);
  syncChildren(select, [...names], {
    key: (name) => name,
    create: (name) => new Option(name || "All", name),
    update: () => {},
  });
}

function queryOfFilters() {
  const { day, ...query } = Object.fromEntries(new FormData(filters));
  if (!/^\d{4}-/.test(day)) return query;
  const until = new Date(Date.parse(day) + DAY_MS).toISOString().slice(0, 10);
  return { ...query, since: day, until, timezone: TIMEZONE };
}

/** Fetch a page of events and add it to the list, unless the filters have changed meanwhile. */
async function load(add, extra = {}) {
  const target = list;
  try {
    const query = new URLSearchParams({ ...queryOfFilters(), ...extra });
    add(target, await (await request(`page/history?${query}`)).json());
    target.problem = "";
  } catch (error) {
    target.problem = error instanceof Refusal ? error.message : "The server did not answer.";
  }
  if (target === list) render();
}

/** Put new events on top. The list keeps its length, so that a page left open does not grow. */
function addNewest(target, { events, more }) {
  const last = events.at(-1)?.seq;
  const joins = more && target.events.some(({ seq }) => seq === last);
  const all = joins ? [...events, ...target.events.filter(({ seq }) => seq < last)] : events;
  const kept = all.slice(0, Math.max(target.events.length, events.length));
  target.more = joins ? target.more || kept.length < all.length : more;
  target.events = kept;
}

async function loadOlder() {
  const before = list.events.at(-1).seq;
  const addOlder = (target, { events, more }) => {
    const last = target.events.at(-1).seq;
    if (last === before) Object.assign(target, { events: [...target.events, ...events], more });
  };
  await load(addOlder, { before });
}

function render() {
  const isFiltered = Object.values(queryOfFilters()).some(Boolean);
  const isEmpty = !list.events.length && !list.problem;
  document.getElementById("no-events").hidden = !isEmpty || isFiltered;
  document.getElementById("no-matches").hidden = !isEmpty || !isFiltered;
  setText(section, ".problem", list.problem);
  older.hidden = !list.more;
  const rows = document.getElementById("events");
  syncChildren(rows, list.events, {
    key: (event) => `${store.identity}-${event.seq}`,
    create: createRow,
    update: (row, event) => setText(row, "time", formatWhen(event)),
  });
  thumbnails.disconnect(); // which would keep the rows that have gone
  for (const canvas of rows.querySelectorAll("canvas[data-seq]:not(.painted)")) {
    thumbnails.observe(canvas);
  }
}

function createRow(event) {
  const row = fromTemplate("event-row");
  const tones = { enter: "good", in: "good", dwell: "warn" };
  setText(row, ".kind", event.kind).dataset.tone = tones[event.kind] ?? "";
  setText(row, ".what", describe(event));
  setText(row, ".where", details(event));
  const button = row.querySelector(".thumbnail");
  button.hidden = !event.snapshot;
  button.ariaLabel = `Snapshot of ${describe(event)}`;
  button.onclick = () => openSnapshot(event);
  if (event.snapshot) button.querySelector("canvas").dataset.seq = event.seq;
  return row;
}

function describe({ label, id, name }) {
  return `${label} #${id} at ${name}`;
}

function details({ source, seconds, attributes }) {
  const text = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const known = Object.entries(attributes).map(([name, value]) => `${name}: ${text(value)}`);
  const stay = seconds === null ? [] : [`stayed ${formatDuration(seconds)}`];
  return [source, ...stay, ...known].join(" · ");
}

/** Return the local time of a live camera's event, or how far into its file any other came. */
function formatWhen({ utc, time }) {
  return utc ? formatMoment(Date.parse(utc) / 1000, true) : `${time.toFixed(1)} s into the video`;
}

async function paintSnapshot(canvas, seq, options = {}) {
  canvas.dataset.seq = seq;
  const reply = await request(`v1/history/${seq}/snapshot`);
  const image = await createImageBitmap(await reply.blob(), options);
  if (canvas.dataset.seq === String(seq)) {
    paint(canvas, image);
    canvas.classList.add("painted");
  }
  image.close();
}

async function openSnapshot(event) {
  const canvas = dialog.querySelector("canvas");
  canvas.classList.remove("painted");
  setText(dialog, "h2", describe(event));
  setText(dialog, ".details", `${event.kind} · ${formatWhen(event)} · ${details(event)}`);
  setText(dialog, ".problem", "");
  dialog.showModal();
  await paintSnapshot(canvas, event.seq).catch((error) => setText(dialog, ".problem", error.message));
}

filters.onchange = () => {
  offerChoices("name", regionNames(filters.elements.camera.value));
  list = emptyList();
  load(addNewest);
};
filters.onsubmit = (event) => event.preventDefault();
older.onclick = loadOlder;
