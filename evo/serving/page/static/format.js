// Numbers as the page writes them.

export function counted(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

export function formatRate(framesPerSecond) {
  return `${framesPerSecond.toFixed(framesPerSecond < 100 ? 1 : 0)} fps`;
}

export function formatDuration(seconds) {
  if (seconds >= 120) return `${Math.round(seconds / 60)} min`;
  if (seconds >= 1) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
}
