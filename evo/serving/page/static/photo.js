// Sends a photo to an engine, and shows the result drawn on it.

import { readPictures, Refusal, request } from "./api.js";
import { showCaptions } from "./captions.js";
import { paint, setText } from "./dom.js";
import { formatDuration } from "./format.js";

const TIMEOUT_MS = 120_000;

const dialog = document.getElementById("photo");
let latestAttempt = 0;
let latestEngine = null;

// A browser leaves the page for a file that is dropped beside its target.
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  if (event.dataTransfer.files.length) event.preventDefault();
});

/** Let a photo be dropped on an engine's card, or chosen with its button. */
export function acceptPhotos(card, engine) {
  const input = card.querySelector("input");
  card.querySelector(".drop").onclick = () => input.click();
  input.onchange = () => {
    tryPhotos(engine, [...input.files]);
    input.value = ""; // so that the same file can be chosen again
  };
  acceptDrops(card, (files) => tryPhotos(engine, files));
}

function acceptDrops(target, take) {
  target.ondragover = () => target.classList.add("dragging");
  target.ondragleave = () => target.classList.remove("dragging");
  target.ondrop = (event) => {
    event.preventDefault();
    target.classList.remove("dragging");
    take([...event.dataTransfer.files]);
  };
}

async function tryPhotos(engine, files) {
  const attempt = ++latestAttempt;
  latestEngine = engine;
  const isOneFile = files.length === 1;
  setText(dialog, "h2", isOneFile ? `${files[0].name} on ${engine}` : engine);
  show(isOneFile ? { timing: "Running…" } : { problem: "Drop one photo's file at a time." });
  if (!dialog.open) dialog.showModal();
  if (!isOneFile) return;
  const outcome = await infer(engine, files[0]);
  if (attempt === latestAttempt) show(outcome);
}

async function infer(engine, file) {
  const route = `page/photo?${new URLSearchParams({ engine })}`;
  const headers = { "Content-Type": "application/octet-stream" };
  try {
    const options = { method: "POST", headers, body: file, timeout: TIMEOUT_MS };
    const [result] = await readPictures(await request(route, options));
    const device = result.device + (result.simulated ? " (simulated)" : "");
    return { ...result, timing: `${formatDuration(result.seconds)} on ${device}` };
  } catch (error) {
    if (error instanceof Refusal) return { problem: error.message };
    return { problem: "The photo did not get through. Check the file, and that the server is up." };
  }
}

function show({ image, captions = [], timing = "", summary = "", problem = "" }) {
  dialog.querySelector(".stage").hidden = !image;
  if (image) {
    const view = dialog.querySelector(".view");
    view.style.setProperty("--shape", image.width / image.height);
    paint(view.querySelector("canvas"), image);
    showCaptions(view.querySelector(".captions"), captions);
    image.close();
  }
  setText(dialog, ".timing", timing).hidden = !timing;
  setText(dialog, ".summary", summary).hidden = !summary;
  setText(dialog, ".problem", problem);
}

// The dialog and its backdrop cover the cards, so they take the next photo.
acceptDrops(dialog, (files) => tryPhotos(latestEngine, files));
