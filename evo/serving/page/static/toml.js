// Writes zones and lines as a config's TOML.

/** Return any text as a TOML string. JSON's escapes are TOML's, but for two cases. */
export function tomlString(text) {
  const withoutLoneSurrogates = new TextDecoder("utf-8", { ignoreBOM: true }).decode(
    new TextEncoder().encode(text),
  );
  return JSON.stringify(withoutLoneSurrogates).replaceAll("\x7f", "\\u007f");
}

function tomlKey(name) {
  return /^[A-Za-z0-9_-]+$/.test(name) ? name : tomlString(name);
}

/** Return the lines for a camera's table that give it exactly these zones and lines. */
export function configLines(camera, regions) {
  const lines = [`# In [cameras.${tomlKey(camera)}], in place of its zones and lines:`];
  for (const kind of ["zones", "lines"]) {
    const entries = regions.filter((region) => region.kind === kind).map(tomlEntry);
    if (entries.length) lines.push(`${kind} = { ${entries.join(", ")} }`);
  }
  return `${lines.join("\n")}\n`;
}

function tomlEntry({ name, points }) {
  const pair = (point) => `[${point.map((number) => Number(number.toFixed(4))).join(", ")}]`;
  return `${tomlKey(name)} = [${points.map(pair).join(", ")}]`;
}
