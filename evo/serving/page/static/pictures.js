// Fetches the live pictures of the cameras that are on screen, all in one request.

import { readPictures, request } from "./api.js";
import { paint } from "./dom.js";

const views = new Map(); // by canvas

const observer = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (views.has(target)) views.get(target).isOnScreen = isIntersecting;
  }
});

/**
 * Keep a camera's picture on a canvas, until the canvas leaves the page or gets another.
 * `onCaptions` is given each picture's.
 */
export function watch(canvas, camera, onCaptions = () => {}) {
  views.set(canvas, { canvas, camera, onCaptions, version: null, isOnScreen: false });
  observer.unobserve(canvas); // so that it reports afresh
  observer.observe(canvas);
}

export async function refreshPictures() {
  forgetRemovedCanvases();
  const onScreen = [...views.values()].filter((view) => view.isOnScreen);
  if (!onScreen.length) return;
  for (const { camera, version, image, captions } of await fetchNewPictures(onScreen)) {
    for (const view of onScreen.filter((view) => view.camera === camera)) {
      paint(view.canvas, image);
      view.onCaptions(captions);
      view.version = view.canvas.dataset.version = version;
    }
    image.close();
  }
}

async function fetchNewPictures(onScreen) {
  const query = new URLSearchParams();
  for (const { camera, version } of onScreen) {
    query.append("camera", camera);
    const isOnAll = onScreen.every((view) => view.camera !== camera || view.version === version);
    if (version && isOnAll) query.append("version", version);
  }
  try {
    return await readPictures(await request(`page/pictures?${query}`));
  } catch {
    return []; // the request for the state finds out why, and says so
  }
}

function forgetRemovedCanvases() {
  for (const canvas of views.keys()) {
    if (!canvas.isConnected) {
      observer.unobserve(canvas);
      views.delete(canvas);
    }
  }
}
