// Draws the shapes that are being outlined, over a camera's picture.

const COLOR = "#22e6ff";
const FILL = "rgb(34 230 255 / 18%)";
const ARROW_LENGTH = 30;

/** Draw shapes, and a cross at any `cursor`. Their points are pixels of a picture of `size`. */
export function drawSketch(canvas, size, shapes, cursor) {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(context, { strokeStyle: COLOR, lineWidth: 2, shadowColor: "black", shadowBlur: 3 });
  const toScreen = (point) => point.map((number) => (number * canvas.clientWidth) / size[0]);

  for (const shape of shapes) {
    const points = shape.points.map(toScreen);
    if (shape.kind === "zones") drawZone(context, points);
    else if (points.length === 2) drawLine(context, ...points);
    for (const point of points) drawHandle(context, point);
  }
  if (cursor) drawCross(context, toScreen(cursor));
}

function strokeThrough(context, points) {
  context.beginPath();
  for (const point of points) context.lineTo(...point);
  context.stroke();
}

function drawZone(context, points) {
  strokeThrough(context, [...points, ...points.slice(0, 1)]);
  context.fillStyle = FILL;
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
