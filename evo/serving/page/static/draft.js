// The changes that the user has drawn but not yet put in the config.
//
// A draft is { added, removed, hand }: the finished new shapes, the names of the config's shapes that
// are to go, and the shape in hand. It holds no shape of the config's, so it outlasts any reload. Each
// function returns a new draft, and an earlier one is an undo.

import { isSameShape, unusedName, whatIsMissing, withShape } from "./shapes.js";

export function emptyDraft(configured) {
  return withNewHand({ added: [], removed: [] }, "zones", configured);
}

/** Return the config's shapes as the draft changes them, without the one in hand. */
export function finishedShapes({ added, removed }, configured) {
  return added.reduce(withShape, configured.filter(({ name }) => !removed.includes(name)));
}

/** Return all the shapes that the config should have. */
export function allShapes(draft, configured) {
  const finished = finishedShapes(draft, configured);
  return whatIsMissing(draft.hand) ? finished : withShape(finished, draft.hand);
}

export function withHand(draft, changes) {
  return { ...draft, hand: { ...draft.hand, ...changes } };
}

/** Keep the shape in hand if it is whole, and start another. */
export function startShape(draft, kind, configured) {
  const { hand } = draft;
  if (!whatIsMissing(hand)) {
    return withNewHand({ ...draft, added: withShape(draft.added, hand) }, kind, configured);
  }
  const fresh = withNewHand(draft, kind, configured);
  return hand.isNamedByUser ? withHand(fresh, { name: hand.name, isNamedByUser: true }) : fresh;
}

export function removeShape(draft, name) {
  const added = draft.added.filter((shape) => shape.name !== name);
  return { ...draft, added, removed: [...draft.removed, name] };
}

/** Follow a reload: forget what the config now has, and give up the names that it has taken. */
export function afterReload(draft, configured) {
  const has = (name) => configured.some((shape) => shape.name === name);
  const isSaved = (shape) => configured.some((other) => isSameShape(shape, other));
  const taken = [...configured, ...draft.added, draft.hand];
  const withFreeName = (shape) => {
    if (shape.isNamedByUser || !has(shape.name)) return shape;
    taken.push({ ...shape, name: unusedName(shape.kind, taken) });
    return taken.at(-1);
  };
  const added = draft.added.filter((shape) => !isSaved(shape)).map(withFreeName);
  const redrawn = [...draft.added, draft.hand].filter(isSaved).map(({ name }) => name);
  const rest = { added, removed: draft.removed.filter((name) => has(name) && !redrawn.includes(name)) };
  if (isSaved(draft.hand)) return withNewHand(rest, draft.hand.kind, configured);
  return { ...rest, hand: withFreeName(draft.hand) };
}

function withNewHand(draft, kind, configured) {
  const name = unusedName(kind, [...configured, ...draft.added]);
  return { ...draft, hand: { kind, name, points: [], isNamedByUser: false } };
}
