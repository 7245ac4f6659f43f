// The notices at the top of the page. A bad one stays for as long as its cause does.

import { fromTemplate, setText, syncChildren } from "./dom.js";
import { formatMoment } from "./format.js";

const STORAGE_KEY = "evo-dismissed";
let dismissed = null; // the time of the last good news that was dismissed

try {
  dismissed = Number(sessionStorage.getItem(STORAGE_KEY));
} catch {
  // The browser forbids storage, so the notice will be back with the page.
}

export function showNotices(notices) {
  const shown = notices.filter(({ tone, at }) => tone !== "good" || at !== dismissed);
  syncChildren(document.getElementById("notices"), shown, {
    key: (notice) => notice.key,
    create: () => fromTemplate("notice"),
    update: updateNotice,
  });
}

function updateNotice(row, { tone, title, text, at }) {
  row.dataset.tone = tone;
  setText(row, "strong", title);
  setText(row, "time", at ? formatMoment(at) : "");
  setText(row, ".text", text);
  const button = row.querySelector("button");
  button.hidden = tone !== "good";
  button.onclick = () => {
    row.remove();
    dismissed = at;
    try {
      sessionStorage.setItem(STORAGE_KEY, at);
    } catch {
      // As above.
    }
  };
}
