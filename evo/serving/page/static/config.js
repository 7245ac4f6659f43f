// Writes parts of a config in its own format, which is TOML, YAML or JSON.

/** Return text as a string of any of the three. JSON's escapes suit them all, and some need more. */
function quoted(text) {
  const withoutLoneSurrogates = new TextDecoder("utf-8", { ignoreBOM: true }).decode(
    new TextEncoder().encode(text),
  );
  const escape = (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(withoutLoneSurrogates).replace(/[\x7f-\x9f\u2028\u2029\ufffe\uffff]/g, escape);
}

function entry(format, key, text) {
  if (format !== "TOML") return `${quoted(key)}: ${text}`;
  return `${/^[A-Za-z0-9_-]+$/.test(key) ? key : quoted(key)} = ${text}`;
}

/** Return a value on one line. A Map is a table, since a name may be anything. */
function inline(format, value) {
  if (typeof value === "string") return quoted(value);
  if (Array.isArray(value)) return `[${value.map((item) => inline(format, item)).join(", ")}]`;
  if (!(value instanceof Map)) return String(value);
  const entries = [...value].map(([key, item]) => entry(format, key, inline(format, item)));
  return entries.length ? `{ ${entries.join(", ")} }` : "{}";
}

/** Return a line for each key of a camera's table, indented as a config usually has them. */
function cameraKeys(format, keys) {
  const lines = Object.entries(keys).map(([key, value]) => {
    const text = inline(format, value);
    return format === "YAML" ? `    ${key}: ${text}` : entry(format, key, text);
  });
  return lines.join(format === "JSON" ? ",\n" : "\n");
}

/** Return the lines for a camera's table that give it exactly these zones and lines. */
export function shapeLines(format, shapes) {
  const value = ({ points, dwell }) => (dwell ? new Map(Object.entries({ points, dwell })) : points);
  const table = (kind) =>
    new Map(shapes.filter((shape) => shape.kind === kind).map((shape) => [shape.name, value(shape)]));
  return `${cameraKeys(format, { zones: table("zones"), lines: table("lines") })}\n`;
}

/** Return the lines that add a first camera to a config. */
export function firstCameraLines(format, source, engine) {
  const keys = cameraKeys(format, { source, engine });
  if (format === "TOML") return `[cameras.door]\n${keys}\n`;
  if (format === "YAML") return `cameras:\n  door:\n${keys}\n`;
  return `"cameras": { "door": { ${keys.replace("\n", " ")} } },\n`;
}
