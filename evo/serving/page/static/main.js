// Keeps the page up to date with the server's state, and says when there is none to be had.

import { poll, Refusal, request, TIMEZONE } from "./api.js";
import { showCameras } from "./cameras.js";
import { setText } from "./dom.js";
import { showEngines } from "./engines.js";
import { showFirstCamera } from "./first-camera.js";
import { showHistory } from "./history.js";
import { showNotices } from "./notices.js";
import { followCameras } from "./outline.js";
import { refreshPictures } from "./pictures.js";
import { showToday } from "./today.js";
import { currentToken, onNewToken, showSignIn } from "./token.js";

const STATE_INTERVAL_MS = 1000;
const PICTURE_INTERVAL_MS = 100;

const main = document.querySelector("main");
let isConnected = false;

async function refreshState() {
  const token = currentToken();
  let state;
  try {
    state = await (await request(`page/state?${new URLSearchParams({ timezone: TIMEZONE })}`)).json();
  } catch (error) {
    if (token !== currentToken()) return; // a new one was typed meanwhile
    if (error instanceof Refusal && error.status === 401) lock();
    else showConnection("Offline", "bad", { isOffline: true });
    isConnected = false;
    return;
  }
  isConnected = true;
  main.hidden = false;
  showSignIn(false);
  if (!state.ready) showConnection("Stopping", "warn");
  else if (state.notices.some(({ tone }) => tone === "bad")) showConnection("Needs attention", "bad");
  else showConnection("Connected", "good");
  showNotices(state.notices);
  showCameras(state);
  followCameras(state.cameras);
  showToday(state.today, state.cameras);
  showEngines(state.engines, state.sample_seconds);
  await showHistory(state);
  await showFirstCamera(state);
}

function lock() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  main.hidden = true;
  showConnection("Locked", "warn");
  showSignIn(true);
}

function showConnection(text, tone, { isOffline = false } = {}) {
  setText(document, "#connection", text).dataset.tone = tone;
  document.getElementById("offline").hidden = !isOffline;
  main.classList.toggle("stale", isOffline);
}

onNewToken(refreshState);
poll(STATE_INTERVAL_MS, refreshState);
poll(PICTURE_INTERVAL_MS, async () => {
  if (isConnected) await refreshPictures();
});
