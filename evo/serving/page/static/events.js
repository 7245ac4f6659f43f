// The list of recent events, newest first.

import { fromTemplate, setText, syncChildren } from "./dom.js";
import { formatDuration } from "./format.js";

export function showEvents(events, cameras) {
  document.getElementById("event-section").hidden = !cameras.length;
  document.getElementById("no-events").hidden = events.length > 0;
  syncChildren(document.getElementById("events"), events, {
    key: (event) => JSON.stringify(event),
    create: () => fromTemplate("event-row"),
    update: updateRow,
  });
}

function updateRow(row, event) {
  const isArrival = event.kind === "enter" || event.kind === "in";
  const stay = event.seconds === null ? "" : ` · ${formatDuration(event.seconds)}`;
  setText(row, ".kind", event.kind).dataset.tone = isArrival ? "good" : "";
  setText(row, ".what", `${event.label} #${event.id} at ${event.name}`);
  setText(row, ".where", event.source + stay);
  setText(row, "time", formatWhen(event));
}

/** Return the local time of a live camera's event, or how far into its file any other came. */
function formatWhen({ utc, time }) {
  if (!utc) return `${time.toFixed(1)} s in`;
  const date = new Date(utc);
  const isToday = date.toDateString() === new Date().toDateString();
  const day = isToday ? {} : { month: "short", day: "numeric" };
  const seconds = isToday ? { second: "2-digit" } : {};
  return date.toLocaleString([], { ...day, hour: "numeric", minute: "2-digit", ...seconds });
}
