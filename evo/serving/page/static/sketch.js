// Draws zones and lines over a camera's picture.

export const COLORS = { saved: [255, 214, 0], new: [34, 230, 255], wrong: [255, 92, 80] };
const ARROW_LENGTH = 24;

/** Draw shapes that each have a `color`, and a cross at any `cursor`. Points are in fractions. */
export function drawSketch(canvas, shapes, cursor) {
  const { clientWidth, clientHeight } = canvas;
  canvas.width = clientWidth * devicePixelRatio;
  canvas.height = clientHeight * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(context, { lineWidth: 2, shadowColor: "black", shadowBlur: 3 });
  const toScreen = ([x, y]) => [x * clientWidth, y * clientHeight];

  for (const shape of shapes) {
    const points = shape.points.map(toScreen);
    context.strokeStyle = `rgb(${shape.color.join(" ")})`;
    context.fillStyle = `rgb(${shape.color.join(" ")} / ${shape.hasHandles ? 18 : 0}%)`;
    if (shape.kind === "zones") drawZone(context, points);
    else if (points.length === 2) drawLine(context, ...points);
    for (const point of shape.hasHandles ? points : []) drawHandle(context, point);
  }
  if (cursor) drawCross(context, toScreen(cursor));
}

/** Return a shape's name as a caption at its highest point. */
export function captionOf({ name, points, color }) {
  const at = points.reduce((highest, point) => (point[1] < highest[1] ? point : highest));
  return { text: name, at, color: [0, 0, 0], background: color };
}

function strokeThrough(context, points) {
  context.beginPath();
  for (const point of points) context.lineTo(...point);
  context.stroke();
}

function drawZone(context, points) {
  strokeThrough(context, [...points, ...points.slice(0, 1)]);
  context.fill("evenodd");
}

/** Draw a line, with an arrow that points the way that counts as "in". */
function drawLine(context, [x1, y1], [x2, y2]) {
  strokeThrough(context, [[x1, y1], [x2, y2]]);
  context.save();
  context.translate((x1 + x2) / 2, (y1 + y2) / 2);
  context.rotate(Math.atan2(y2 - y1, x2 - x1));
  strokeThrough(context, [[0, 0], [0, ARROW_LENGTH]]);
  strokeThrough(context, [[-8, ARROW_LENGTH - 9], [0, ARROW_LENGTH], [8, ARROW_LENGTH - 9]]);
  context.restore();
}

function drawHandle(context, [x, y]) {
  context.beginPath();
  context.arc(x, y, 4.5, 0, 2 * Math.PI);
  context.fillStyle = "white";
  context.fill();
  context.stroke();
}

function drawCross(context, [x, y]) {
  context.strokeStyle = "white";
  strokeThrough(context, [[x - 12, y], [x + 12, y]]);
  strokeThrough(context, [[x, y - 12], [x, y + 12]]);
}
