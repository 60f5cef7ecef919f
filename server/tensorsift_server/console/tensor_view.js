// One tensor: its facts, and a histogram, a heat map and a grid of a slice. The server selects what is drawn,
// so the cost does not depend on the tensor's size.

import { call } from "./api.js";
import { card, code, el, facts, field, note, state, text } from "./dom.js";
import { byteCount, dtypeName, elementCount, encodeIndices } from "./elements.js";
import * as format from "./format.js";
import { Grid } from "./grid.js";
import { Panel } from "./panel.js";
import { heatMap, histogram } from "./plots.js";
import { run, sliceOp } from "./programs.js";
import { remember } from "./route.js";
import * as slices from "./slices.js";

const HISTOGRAM_VALUES = 16384;
const [MAP_ROWS, MAP_COLUMNS] = [128, 128];
const HINT = ["Write it as in NumPy, such as ", code("0, 10:20, ::2"), ", or clear it for the whole tensor."];

export function tensorView({ name = "", slice = "" }, signal) {
  const page = new Panel("the tensor", signal);
  page.load(async (loading) => {
    const describe = async (during) => (await call("TensorService/GetTensor", { name }, during)).tensor;
    const [summary, drawings] = [el("section", { class: "card" }), new Panel("the values", signal, HINT)];
    const draw = (subscript, known) =>
      drawings.load(async (during) => {
        const info = known ?? (await describe(during));
        known = undefined; // It may have changed by the time of another try.
        summary.replaceChildren(factsOf(info));
        return drawSlice(info, subscript, during, signal);
      });
    const submit = (subscript) => {
      remember({ slice: subscript || undefined });
      draw(subscript);
    };
    draw(slice, await describe(loading));
    return [
      summary,
      field("Slice", { value: slice, placeholder: "As in NumPy, such as 0, 10:20, ::2" }, "Show", submit),
      drawings.node,
    ];
  });
  return [text(name), page.node];
}

function factsOf(info) {
  const derived = (info.derived ?? []).map(
    ({ kind, memoryBytes, ready }) => `${kind}, ${ready ? format.size(memoryBytes) : "being built"}`,
  );
  return facts({
    Dtype: dtypeName(info.dtype),
    Shape: format.shape(info.shape),
    Elements: format.count(elementCount(info.shape)),
    Size: format.size(byteCount(info)),
    Device: info.device,
    Expires: info.expireTime ? format.moment(info.expireTime) : "Never",
    Etag: info.etag,
    Indexes: derived.join("; "),
  });
}

async function drawSlice({ name, shape: extents = [] }, subscript, loading, view) {
  if (!elementCount(extents))
    return state("This tensor has no elements, so there is nothing to draw. Append some, and press Show.");
  const shape = extents.map(Number);
  const selection = slices.parse(subscript, shape);
  const count = slices.total(selection);
  if (!count) return state("This slice has no elements. Widen it, or clear it.");

  const plane = slices.plane(selection);
  const grid = new Grid(name, plane, view);
  const thinned = slices.thinned(
    plane,
    grid.axes.length === 2 ? [MAP_ROWS, MAP_COLUMNS] : [MAP_ROWS * MAP_COLUMNS],
  );
  const ops = [sliceOp(name, selection), sliceOp(name, thinned), sliceOp(name, grid.selection())];
  const inputs = [];
  if (count > HISTOGRAM_VALUES) {
    // Evenly spaced elements could all be of one column.
    const coordinates = slices.randomCoordinates(selection, HISTOGRAM_VALUES);
    inputs.push({ name: "sample", tensor: encodeIndices(coordinates, [HISTOGRAM_VALUES, shape.length]) });
    ops[0] = { gatherNd: { x: { stored: name }, indices: { value: "sample" } } };
  }
  const [sample, mapped, first] = await run(ops, inputs, loading);
  if (mapped.values.length !== slices.total(thinned)) throw new Error("the tensor's shape has just changed");

  const counted = inputs.length
    ? `A random sample of ${format.count(HISTOGRAM_VALUES)} of the ${format.count(count)} values. It may miss rare ones.`
    : `All ${format.plural(count, "value")}.`;
  const spacing = slices.total(thinned) < slices.total(plane) ? ", sampled at evenly spaced positions" : "";
  const where = code(slices.written(plane, shape));
  const map = drawMap(mapped, grid);
  grid.show(first);
  return [
    el(
      "div",
      { class: "columns" },
      card("Histogram", histogram(sample), note(counted)),
      card(
        "Heat map",
        map,
        note("The plane ", where, `${spacing}. Click it, or use the arrow keys on it, to move the grid.`),
      ),
    ),
    card(
      "Values",
      slices.total(plane) < count && note("These are of ", where, ". Give an index for another plane."),
      grid.panel.node,
    ),
  ];
}

/** The heat map, on which a frame marks the grid's place. One axis is wrapped into rows. */
function drawMap(mapped, grid) {
  const [size, axes] = [mapped.values.length, grid.axes];
  const width =
    axes.length === 2 ? mapped.shape[1] : Math.min(size, MAP_COLUMNS, 10 * Math.ceil(Math.sqrt(size) / 5));
  const { canvas, key } = heatMap(mapped, width);
  const frame = el("span", {});
  const onclick = ({ offsetX, offsetY }) => {
    const [x, y] = [offsetX / canvas.clientWidth, offsetY / canvas.clientHeight];
    const along = (Math.floor(y * canvas.height) * width + x * width) / size;
    grid.moveTo(
      (axes.length === 2 ? [y, x] : [along]).map((share, at) => Math.floor(share * axes[at]?.count)),
    );
  };
  const onkeydown = (event) => {
    const pages = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (!pages || event.altKey) return;
    event.preventDefault();
    grid.turn(axes.length === 2 ? pages : [pages[0] + pages[1]]);
  };
  grid.onmove = () => {
    const [start, extent] = [grid.offsets, grid.limits].map((counts) =>
      axes.map(({ count }, at) => counts[at] / count),
    );
    if (axes.length === 1) {
      const [first, last] = [start[0], Math.min(1, start[0] + extent[0])].map(
        (share) => (share * size) / width,
      );
      start.splice(0, 1, Math.floor(first) / canvas.height, 0);
      extent.splice(0, 1, (Math.ceil(last) - Math.floor(first)) / canvas.height, 1);
    }
    const percent = (share = 0) => `${100 * share}%`;
    const [height, across] = [0, 1].map((at) => percent(Math.min(extent[at] ?? 1, 1 - (start[at] ?? 0))));
    Object.assign(frame.style, {
      top: `min(${percent(start[0])}, 100% - 8px)`,
      left: `min(${percent(start[1])}, 100% - 8px)`,
      height,
      width: across,
    });
  };
  return [
    el(
      "div",
      {
        class: "heat-map",
        tabindex: 0,
        role: "application",
        "aria-label": "Heat map. Arrow keys move the grid.",
        onclick,
        onkeydown,
      },
      canvas,
      frame,
    ),
    key,
  ];
}
