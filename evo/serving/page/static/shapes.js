// The rules for zones and lines. A shape is { kind: "zones" or "lines", name, points }.

/** Return what a shape still needs before a config would take it, or null if nothing. */
export function whatIsMissing({ kind, name, points }) {
  if (kind === "lines" && points.length < 2) return "Click the two ends of the line.";
  if (kind === "zones" && points.length < 3) {
    return "Click three or more corners, around where objects touch the ground.";
  }
  if (kind === "zones" && areInLine(points)) return "Add a corner that is off this line.";
  if (!name) return "Give it a name.";
  return null;
}

/** Return a shape's points with one more. A line that has both ends gets a new second end. */
export function withPoint({ kind, points }, point) {
  const kept = kind === "lines" ? points.slice(0, 1) : points;
  const isRepeat = kept.some(([x, y]) => x === point[0] && y === point[1]);
  return isRepeat ? points : [...kept, point];
}

/** Return a name such as zone2 that none of these shapes has. */
export function unusedName(kind, shapes) {
  for (let number = 1; ; number++) {
    const name = `${kind === "zones" ? "zone" : "line"}${number}`;
    if (!shapes.some((shape) => shape.name === name)) return name;
  }
}

/** Return the shapes with one more, in place of any that has its name. */
export function withShape(shapes, shape) {
  return [...shapes.filter(({ name }) => name !== shape.name), shape];
}

function areInLine([[x1, y1], [x2, y2], ...others]) {
  return others.every(([x, y]) => (x - x1) * (y2 - y1) === (y - y1) * (x2 - x1));
}
