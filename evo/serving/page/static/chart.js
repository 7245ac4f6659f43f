// A small chart of one figure over time, with the newest sample at the right.

import { setText } from "./dom.js";
import { formatDuration } from "./format.js";

const MIN_SAMPLES_ACROSS = 30;
const HEADROOM = 1.15;

/** Fill a <figure>. A value of null is a sample in which there was nothing to measure. */
export function showChart(figure, values, sampleSeconds, format) {
  const across = Math.max(values.length, MIN_SAMPLES_ACROSS);
  const peak = Math.max(0, ...values);
  const x = (position) => (100 * (across - values.length + position)) / (across - 1);
  const y = (value) => 100 - (100 * value) / (peak * HEADROOM || 1);

  let line = "";
  let area = "";
  for (const run of unbrokenRuns(values)) {
    const points = run.map((position) => `${x(position)},${y(values[position])}`).join(" ");
    line += `M${points} h0`; // the last step makes a lone sample a dot
    area += `M${x(run[0])},100 ${points} V100 Z`;
  }
  figure.querySelector(".line").setAttribute("d", line);
  figure.querySelector(".area").setAttribute("d", area);

  const latest = values.at(-1);
  const span = `last ${formatDuration(across * sampleSeconds)}`;
  const peakText = peak ? `peak ${format(peak)}` : "";
  setText(figure, "strong", latest ? format(latest) : "–");
  setText(figure, ".span", span);
  setText(figure, ".peak", peakText);
  figure.querySelector("svg").ariaLabel = `Chart of the ${span}, ${peakText || "with no results"}`;
}

/** Return the positions of the values, in lists that end at each null. */
function unbrokenRuns(values) {
  const runs = [[]];
  values.forEach((value, position) => {
    if (value === null) runs.push([]);
    else runs.at(-1).push(position);
  });
  return runs.filter((run) => run.length);
}
