// Numbers and times as the page writes them.

export function formatNumber(number) {
  return number.toLocaleString("en");
}

export function counted(number, noun) {
  return `${formatNumber(number)} ${noun}${number === 1 ? "" : "s"}`;
}

export function formatRate(framesPerSecond) {
  const decimals = framesPerSecond >= 100 ? 0 : framesPerSecond && framesPerSecond < 0.1 ? 2 : 1;
  return `${framesPerSecond.toFixed(decimals)} fps`;
}

export function formatDuration(seconds) {
  if (seconds >= 7200) return `${(seconds / 3600).toFixed(1)} h`;
  if (seconds >= 120) return `${Math.round(seconds / 60)} min`;
  if (seconds >= 1) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
}

/** Return a Unix time by the browser's clock, with its date unless that is today's. */
export function formatMoment(unixSeconds, withSeconds = false) {
  const [date, now] = [new Date(unixSeconds * 1000), new Date()];
  const parts = { hour: "numeric", minute: "2-digit", second: withSeconds ? "2-digit" : undefined };
  if (date.toDateString() !== now.toDateString()) Object.assign(parts, { month: "short", day: "numeric" });
  if (date.getFullYear() !== now.getFullYear()) parts.year = "numeric";
  return date.toLocaleString([], parts);
}
