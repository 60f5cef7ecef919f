// The drawings: lines over time, histograms and heat maps.

import { el, svg } from "./dom.js";
import { fraction, isFloat, show, summarise } from "./elements.js";
import * as format from "./format.js";

const BINS = 64;
/** From the least value to the greatest, with rising lightness. */
const RAMP = [
  [38, 28, 92],
  [44, 92, 150],
  [32, 152, 142],
  [118, 204, 92],
  [250, 232, 70],
];
const SPECIAL = new Map([
  [NaN, [255, 64, 200]],
  [Infinity, [255, 96, 40]],
  [-Infinity, [0, 0, 0]],
]);

const axis = (...labels) =>
  el(
    "div",
    { class: "axis" },
    labels.map((label) => el("span", {}, label)),
  );
const plot = (label, width, ...children) =>
  svg(
    "svg",
    {
      class: "plot",
      viewBox: `0 0 ${width} 1`,
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": label,
    },
    children,
  );

/** `items` are pairs of a class that sets a colour, and a label. */
export function legend(items) {
  return el(
    "ul",
    { class: "legend" },
    items.map(([kind, label, title = false]) => el("li", { class: kind, title }, label)),
  );
}

/** The colours of the values that are not finite, each with `label(value, count)`. */
function specialLegend(special, label) {
  const items = [...special].map(([value, count]) =>
    el("li", { style: { "--colour": `rgb(${SPECIAL.get(value)})` } }, label(value, count)),
  );
  return el("ul", { class: "legend" }, items);
}

/** Lines over the last `seconds`. Each series has a class, a label and points [age, value], with NaN for a gap. */
export function timeChart(label, series, seconds, showValue) {
  const greatest = Math.max(0, ...series.flatMap(({ points }) => points.map(([, value]) => value || 0)));
  const unit = 10 ** Math.floor(Math.log10(greatest || 1));
  const top = unit * [1, 2, 5, 10].find((multiple) => multiple * unit >= greatest);
  const lines = series.map(({ kind, points }) => {
    const steps = points.map(([age, value], at) => {
      if (Number.isNaN(value)) return "";
      const place = `${seconds - age} ${1 - value / top}`;
      return Number.isNaN(points[at - 1]?.[1] ?? NaN) ? `M${place}h0` : `L${place}`;
    });
    return svg("path", { class: kind, d: steps.join("") });
  });
  return [
    axis(greatest ? showValue(top) : "No calls in this time"),
    plot(
      label,
      seconds,
      svg("path", { class: "gridline", d: `M0 0H${seconds}M0 0.5H${seconds}` }),
      lines.reverse(),
    ),
    axis(`${format.duration(seconds)} ago`, "now"),
    legend(series.map(({ kind, label }) => [kind, label])),
  ];
}

export function histogram({ dtype, values }) {
  const summary = summarise(values);
  const { least, greatest, special } = summary;
  const others = specialLegend(special, (value, count) => `${value}: ${format.count(count)}`);
  if (least === undefined) return [el("p", {}, "No value is finite."), others];
  // Whole numbers get bins of equally many, or some bins would stand out for no reason.
  const areWhole =
    !isFloat(dtype) || values.every((value) => Number.isSafeInteger(value) || special.has(value));
  const span = Number(greatest - least) + 1;
  const width = areWhole ? Math.ceil(span / BINS) : 0;
  const counts = Array(width ? Math.ceil(span / width) : BINS).fill(0);
  for (const value of values) {
    if (special.has(value)) continue;
    const bin = width ? Number(value - least) / width : fraction(value, summary) * BINS;
    counts[Math.min(counts.length - 1, Math.floor(bin))]++;
  }
  const tallest = Math.max(...counts);
  const bars = counts.map((count, at) => {
    const height = Math.max(count / tallest, 0.01); // A lone outlier stays visible.
    return (
      count &&
      svg(
        "rect",
        { x: at + 0.06, y: 1 - height, width: 0.88, height },
        svg("title", {}, format.plural(count, "value")),
      )
    );
  });
  const ends = [show(least, dtype), show(greatest, dtype)];
  return [
    axis(format.count(tallest)),
    plot(`Histogram from ${ends[0]} to ${ends[1]}`, counts.length, bars),
    axis(...ends),
    others,
  ];
}

/** A canvas with a pixel for each value, `width` to a row, and the key to its colours. */
export function heatMap({ dtype, values }, width) {
  const summary = summarise(values);
  const canvas = painted(values, width, (value) => SPECIAL.get(value) ?? colour(fraction(value, summary)));
  const scale = painted(
    Array.from({ length: 64 }, (_, at) => at / 63),
    64,
    colour,
  );
  scale.className = "scale";
  const range = summary.least !== undefined && [
    scale,
    axis(show(summary.least, dtype), show(summary.greatest, dtype)),
  ];
  return { canvas, key: [range, specialLegend(summary.special, String)] };
}

function painted(values, width, colourOf) {
  const image = new ImageData(width, Math.ceil(values.length / width));
  values.forEach((value, at) => {
    image.data.set(colourOf(value), 4 * at);
    image.data[4 * at + 3] = 255;
  });
  const canvas = el("canvas", { width, height: image.height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function colour(share) {
  const place = share * (RAMP.length - 1);
  const below = Math.min(Math.floor(place), RAMP.length - 2);
  return RAMP[below].map((channel, at) => channel + (RAMP[below + 1][at] - channel) * (place - below));
}
