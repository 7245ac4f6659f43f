// Today's counts: each zone's and line's total, and its chart by hour.

import { fromTemplate, setText, syncChildren } from "./dom.js";
import { counted, formatNumber } from "./format.js";

const KINDS = { zones: ["enter"], lines: ["in", "out"] };
const HOURS_BETWEEN_LABELS = 6;

export function showToday(today, cameras) {
  const regions = cameras.flatMap((camera) => camera.regions.map((region) => ({ camera, region })));
  document.getElementById("today-section").hidden = !today || !regions.length;
  if (!today) return;
  syncChildren(document.getElementById("today"), regions, {
    key: ({ camera, region }) => JSON.stringify([camera.name, region.name, region.kind]),
    create: () => fromTemplate("today-card"),
    update: (card, { camera, region }) => updateCard(card, today, camera, region),
  });
}

/** Return a zone's or a line's counts for the day, in words. */
export function describeToday(today, camera, region) {
  const sum = (counts) => counts.reduce((total, count) => total + count);
  return `${describe(seriesOf(today, camera, region).map(sum))} today`;
}

/** Return a list of counts by hour for each kind of event that is charted. */
function seriesOf(today, camera, region) {
  const own = today.series.filter((each) => each.camera === camera.name && each.name === region.name);
  const none = today.hours.map(() => 0);
  return KINDS[region.kind].map((kind) => own.find((each) => each.kind === kind)?.counts ?? none);
}

function describe([arrivals, departures]) {
  if (departures === undefined) return counted(arrivals, "visit");
  return `${formatNumber(arrivals)} in, ${formatNumber(departures)} out`;
}

function updateCard(card, today, camera, region) {
  const series = seriesOf(today, camera, region);
  const peak = Math.max(...series.flat());
  setText(card, "h3", region.name);
  setText(card, ".camera-name", camera.name);
  setText(card, ".total", describeToday(today, camera, region));
  setText(card, ".peak", peak ? `Most in an hour: ${formatNumber(peak)}` : "");
  card.querySelector(".legend").hidden = series.length < 2;
  const hours = today.hours.map((start, number) => ({ start, number }));
  syncChildren(card.querySelector(".hours"), hours, {
    key: ({ start }) => start,
    create: () => fromTemplate("hour"),
    update: (column, { start, number }) => {
      const counts = series.map((each) => each[number]);
      const clock = start.slice(11, 16);
      const hasLabel = Number(clock.slice(0, 2)) % HOURS_BETWEEN_LABELS === 0;
      column.title = column.ariaLabel = `Hour from ${clock}: ${describe(counts)}`;
      column.classList.toggle("now", number === today.now);
      setText(column, ".clock", hasLabel ? clock : "");
      column.querySelectorAll(".bar").forEach((bar, kind) => {
        bar.hidden = kind >= counts.length;
        bar.style.height = counts[kind] ? `max(2px, ${(100 * counts[kind]) / peak}%)` : "0";
      });
    },
  });
}
