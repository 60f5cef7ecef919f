// A *selection* has, for each axis of a tensor, `count` positions from `start`, `step` apart. An axis that an
// integer has fixed is not `kept`.

const INTEGER = /^[-+]?\d+$/;

/** The selection of a subscript in NumPy's syntax, such as "3, 10:20, ::2". */
export function parse(subscript, shape) {
  const items = subscript
    .trim()
    .replace(/^\[(.*)\]$/, "$1")
    .split(",")
    .map((item) => item.trim());
  if (items.at(-1) === "") items.pop();
  const ellipsis = items.indexOf("...");
  if (ellipsis >= 0)
    items.splice(ellipsis, 1, ...Array(Math.max(0, shape.length - items.length + 1)).fill(":"));
  if (items.length > shape.length) {
    throw new SyntaxError(`the slice has ${items.length} items, and the tensor's rank is ${shape.length}`);
  }
  return shape.map((extent, axis) => parseItem(items[axis] ?? ":", extent, axis));
}

function parseItem(item, extent, axis) {
  if (INTEGER.test(item)) {
    const index = Number(item);
    if (index < -extent || index >= extent) {
      throw new SyntaxError(`index ${item} is out of bounds for axis ${axis}, whose extent is ${extent}`);
    }
    return { start: index < 0 ? index + extent : index, step: 1, count: 1, kept: false };
  }
  const parts = item.split(":").map((part) => part.trim());
  if (parts.length < 2 || parts.length > 3 || !parts.every((part) => !part || INTEGER.test(part))) {
    throw new SyntaxError(`'${item}' is neither an index nor a range`);
  }
  const step = Math.max(-extent, Math.min(extent, Number(parts[2] || 1)));
  if (!step) throw new SyntaxError(`the step of '${item}' is zero`);
  const [low, high] = step > 0 ? [0, extent] : [-1, extent - 1];
  const bound = (part, absent) =>
    part ? Math.max(low, Math.min(high, Number(part) + (part < 0 ? extent : 0))) : absent;
  const [start, stop] =
    step > 0 ? [bound(parts[0], low), bound(parts[1], high)] : [bound(parts[0], high), bound(parts[1], low)];
  return { start, step, count: Math.max(0, Math.ceil((stop - start) / step)), kept: true };
}

export const total = (selection) => selection.reduce((product, { count }) => product * count, 1);
export const keptAxes = (selection) => selection.filter(({ kept }) => kept);
export const position = ({ start, step }, offset) => start + step * offset;

/** The selection with all but its two longest axes fixed at their first positions. */
export function plane(selection) {
  const longest = keptAxes(selection)
    .reverse()
    .sort((a, b) => b.count - a.count)
    .slice(0, 2);
  return selection.map((axis) => (longest.includes(axis) ? axis : { ...axis, count: 1, kept: false }));
}

/** On each kept axis, at most so many positions from an offset. */
export function windowed(selection, offsets, limits) {
  return changed(selection, (axis, at) => ({
    start: position(axis, offsets[at]),
    count: Math.min(limits[at], axis.count - offsets[at]),
  }));
}

/** On each kept axis, at most so many evenly spaced positions. */
export function thinned(selection, limits) {
  return changed(selection, ({ step, count }, at) => {
    const stride = Math.ceil(count / limits[at]);
    return { step: step * stride, count: Math.ceil(count / stride) };
  });
}

function changed(selection, change) {
  let at = 0;
  return selection.map((axis) => (axis.kept ? { ...axis, ...change(axis, at++) } : axis));
}

/** The coordinates of random elements, row by row. They are the same each time, so a drawing does not flicker. */
export function randomCoordinates(selection, count) {
  let seed = 1;
  const random = () => (seed = (seed * 48271) % 2147483647) / 2147483647;
  const coordinates = Array(count * selection.length);
  for (let at = 0; at < coordinates.length; at++) {
    const axis = selection[at % selection.length];
    coordinates[at] = position(axis, Math.floor(((random() + random() / 2 ** 31) % 1) * axis.count));
  }
  return coordinates;
}

/** The `subscripts` of the op `slice`. */
export function subscripts(selection) {
  return selection.map((axis) =>
    axis.kept ? { range: { start: axis.start, stop: stopOf(axis), step: axis.step } } : { index: axis.start },
  );
}

/** The selection in NumPy's syntax. */
export function written(selection, shape) {
  const items = selection.map((axis, at) => {
    if (!axis.kept) return axis.start;
    return axis.step === 1 && axis.count === shape[at]
      ? ":"
      : `${axis.start}:${stopOf(axis) ?? ""}${axis.step === 1 ? "" : `:${axis.step}`}`;
  });
  return `[${items.join(", ")}]`;
}

function stopOf(axis) {
  const stop = position(axis, axis.count - 1) + Math.sign(axis.step);
  return stop < 0 ? undefined : stop;
}
