// Helpers for filling the page. Text only ever goes in through textContent, so it stays text.

/** Return a new copy of the <template> with this id. */
export function fromTemplate(id) {
  return document.getElementById(id).content.firstElementChild.cloneNode(true);
}

/** Set the text of an element within `root`. Equal text is left alone, so it stays selected. */
export function setText(root, selector, text) {
  const element = root.querySelector(selector);
  if (element.textContent !== text) element.textContent = text;
  return element;
}

/** Give `parent` one child for each item, in order, reusing the child that has the same key. */
export function syncChildren(parent, items, { key, create, update }) {
  const keys = new Set(items.map(key));
  const children = new Map();
  for (const child of [...parent.children]) {
    if (keys.has(child.dataset.key)) children.set(child.dataset.key, child);
    else child.remove();
  }
  items.forEach((item, position) => {
    const child = children.get(key(item)) ?? create(item);
    child.dataset.key = key(item);
    update(child, item);
    if (parent.children[position] !== child) {
      parent.insertBefore(child, parent.children[position] ?? null);
    }
  });
}

/** Make a canvas show an image, at the image's own size. */
export function paint(canvas, image) {
  if (canvas.width !== image.width) canvas.width = image.width;
  if (canvas.height !== image.height) canvas.height = image.height;
  canvas.getContext("2d").drawImage(image, 0, 0);
}
