// Writes captions over a picture, at the same size of text however small the picture is.

const css = (channels) => `rgb(${channels.join(" ")})`;
const lastShown = new WeakMap();
const resizes = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    if (target.isConnected) place(target);
    else resizes.unobserve(target);
  }
});

/** Fill a layer. Each caption is { text, color, background, at }, with `at` in fractions. */
export function showCaptions(layer, captions) {
  if (JSON.stringify(captions) === JSON.stringify(lastShown.get(layer))) return;
  if (!lastShown.has(layer)) resizes.observe(layer);
  lastShown.set(layer, captions);
  const labels = captions.map(({ text, color, background }) => {
    const label = document.createElement("span");
    label.textContent = text;
    Object.assign(label.style, { color: css(color), background: css(background) });
    return label;
  });
  layer.replaceChildren(...labels);
  place(layer);
}

/** Put each caption above its point, or lower if that is taken. One with no room is left out. */
function place(layer) {
  const { clientWidth, clientHeight } = layer;
  const labels = [...layer.children];
  const sizes = labels.map((label) => [label.offsetWidth, label.offsetHeight]);
  const taken = [];
  lastShown.get(layer).forEach(({ at: [x, y] }, number) => {
    const [width, height] = sizes[number];
    const left = Math.max(Math.min(x * clientWidth, clientWidth - width), 0);
    let top = Math.max(Math.min(y * clientHeight, clientHeight) - height, 0);
    const overlaps = (other) =>
      left < other.left + other.width && other.left < left + width && Math.abs(top - other.top) < height;
    while (taken.some(overlaps)) top += height;
    const hasRoom = top + height <= clientHeight;
    if (hasRoom) taken.push({ left, top, width });
    const visibility = hasRoom ? "" : "hidden";
    Object.assign(labels[number].style, { translate: `${left}px ${top}px`, visibility });
  });
}
