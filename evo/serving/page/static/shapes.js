// The rules for zones and lines. A shape is { kind: "zones" or "lines", name, points }.

/** Return what a shape still needs before a config would take it, or null if nothing. */
export function whatIsMissing({ kind, name, points }) {
  if (kind === "lines" && points.length < 2) return "Click the two ends of the line.";
  if (kind === "zones" && points.length < 3) {
    return "Click three or more corners, around where objects touch the ground.";
  }
  if (kind === "zones" && points.every((point) => !turn(points[0], points[1], point))) {
    return "Add a corner that is off this line.";
  }
  if (isCrossed({ kind, points })) {
    return "The outline crosses itself. Undo, and click the corners in order around the zone.";
  }
  if (!name) return "Give it a name.";
  return null;
}

/** Return whether two of a zone's edges cross. */
export function isCrossed({ kind, points }) {
  const edges = points.map((point, number) => [point, points[(number + 1) % points.length]]);
  const straddles = ([a, b], [c, d]) => turn(a, b, c) * turn(a, b, d) < 0;
  const crosses = (edge) => edges.some((other) => straddles(edge, other) && straddles(other, edge));
  return kind === "zones" && edges.some(crosses);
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

/** Return the shapes with one more. It replaces any of its name, and keeps that zone's dwell. */
export function withShape(shapes, shape) {
  const old = shapes.find(({ name }) => name === shape.name);
  const dwell = shape.kind === "zones" ? (shape.dwell ?? old?.dwell) : null;
  return [...shapes.filter((other) => other !== old), { ...shape, dwell }];
}

export function isSameShape(first, second) {
  const essence = ({ kind, name, points }) => JSON.stringify([kind, name, points]);
  return essence(first) === essence(second);
}

/** Return a shape in fractions of the picture. A config's is already, if no number is above 1. */
export function inFractions(shape, size) {
  if (shape.points.flat().every((number) => number <= 1)) return shape;
  return { ...shape, points: shape.points.map((point) => point.map((n, axis) => n / size[axis])) };
}

/** Return which way the path from a through b turns at c, or 0 if it goes straight on. */
function turn([ax, ay], [bx, by], [cx, cy]) {
  return Math.sign((bx - ax) * (cy - ay) - (by - ay) * (cx - ax));
}
