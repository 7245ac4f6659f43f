// Requests to the server. None stays open, so any number of tabs fit a browser's six connections.

import { currentToken } from "./token.js";

const TIMEOUT_MS = 8000;

export const TIMEZONE = Intl.DateTimeFormat().resolvedOptions().timeZone ?? "";

/** The server answered with an error. Any other failure of `request` means that it did not. */
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Fetch a route, with the token if there is one. */
export async function request(route, { timeout = TIMEOUT_MS, headers = {}, ...options } = {}) {
  const token = currentToken();
  const response = await fetch(route, {
    headers: token ? { ...headers, Authorization: `Bearer ${token}` } : headers,
    signal: AbortSignal.timeout(timeout),
    cache: "no-store",
    ...options,
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({})); // a proxy's error is not JSON
  throw new Refusal(response.status, body.error ?? `The server answered ${response.status}.`);
}

/** Read a reply of pictures: a JSON list, then each entry's JPEG. Each entry gains an `image`. */
export async function readPictures(response) {
  const body = await response.blob();
  let offset = Number(response.headers.get("Evo-Index-Length"));
  const entries = JSON.parse(await body.slice(0, offset).text());
  const decoded = entries.map(async (entry) => {
    const jpeg = body.slice(offset, offset + entry.bytes, "image/jpeg");
    offset += entry.bytes;
    return { ...entry, image: await createImageBitmap(jpeg) };
  });
  return Promise.all(decoded);
}

/** Call `step` again and again, at most once an interval, and only while the tab is showing. */
export async function poll(intervalMs, step) {
  while (true) {
    while (document.hidden) {
      await new Promise((resolve) => {
        document.addEventListener("visibilitychange", resolve, { once: true });
      });
    }
    const interval = new Promise((resolve) => setTimeout(resolve, intervalMs));
    await step().catch(reportError);
    await interval;
  }
}
