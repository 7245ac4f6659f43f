// Keeps the page up to date with the server's state, and says when there is none to be had.

import { poll, Refusal, request } from "./api.js";
import { showCameras } from "./cameras.js";
import { setText } from "./dom.js";
import { showEngines } from "./engines.js";
import { showEvents } from "./events.js";
import { refreshPictures } from "./pictures.js";
import { askForToken, currentToken } from "./token.js";

const STATE_INTERVAL_MS = 1000;
const PICTURE_INTERVAL_MS = 100;

const main = document.querySelector("main");
let isConnected = false;

async function refreshState() {
  let state;
  try {
    state = await (await request("state")).json();
  } catch (error) {
    isConnected = false;
    if (error instanceof Refusal && error.status === 401) await signIn();
    else showConnection("Offline", "bad");
    return;
  }
  isConnected = true;
  main.hidden = false;
  document.querySelector("nav").hidden = Boolean(currentToken()); // a link cannot carry it
  if (state.ready) showConnection("Connected", "good");
  else showConnection("Stopping", "warn");
  showCameras(state.cameras, state.engines);
  showEvents(state.events, state.cameras);
  showEngines(state.engines, state.sample_seconds);
}

async function signIn() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  main.hidden = true;
  showConnection("Locked", "warn");
  await askForToken();
  await refreshState();
}

function showConnection(text, tone) {
  const isOffline = tone === "bad";
  setText(document, "#connection", text).dataset.tone = tone;
  document.getElementById("offline").hidden = !isOffline;
  main.classList.toggle("stale", isOffline);
}

poll(STATE_INTERVAL_MS, refreshState);
poll(PICTURE_INTERVAL_MS, async () => {
  if (isConnected) await refreshPictures();
});
