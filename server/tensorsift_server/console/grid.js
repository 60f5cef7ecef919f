// The grid of a tensor's values.

import { button, el, state, table, td, th } from "./dom.js";
import { show } from "./elements.js";
import { Panel } from "./panel.js";
import { run, sliceOp } from "./programs.js";
import * as slices from "./slices.js";

const [GRID_ROWS, GRID_COLUMNS] = [12, 10];

/** A page of a plane's values. A plane of one axis is wrapped into rows. */
export class Grid {
  onmove = () => {};

  constructor(name, plane, view) {
    Object.assign(this, { name, plane, axes: slices.keptAxes(plane), panel: new Panel("the values", view) });
    this.limits = this.axes.length === 2 ? [GRID_ROWS, GRID_COLUMNS] : [GRID_ROWS * GRID_COLUMNS];
    this.offsets = this.axes.map(() => 0);
  }

  selection() {
    return slices.windowed(this.plane, this.offsets, this.limits);
  }

  /** Shows the page that has these offsets on the plane. */
  moveTo(offsets) {
    this.offsets = this.axes.map(({ count }, at) => {
      const offset = Math.max(0, Math.min(count - 1, offsets[at]));
      return offset - (offset % this.limits[at]);
    });
    this.show();
  }

  turn(pages) {
    this.moveTo(this.offsets.map((offset, at) => offset + pages[at] * this.limits[at]));
  }

  /** `known` has the page's values, if they have been fetched. */
  show(known) {
    const selection = this.selection();
    this.onmove();
    this.panel.load(async (loading) => {
      const page = known ?? (await run([sliceOp(this.name, selection)], [], loading))[0];
      if (page.values.length !== slices.total(selection))
        return state("The tensor's shape has changed. Press Show.");
      return [this.#table(page, slices.keptAxes(selection)), this.#buttons()];
    });
  }

  #table({ dtype, values }, [down, across]) {
    const cells = Array.from(values, (value) =>
      td(show(value, dtype), !Number.isFinite(Number(value)) && "special"),
    );
    if (!down) return table("Values", [th("Value")], [cells], "values");
    const width = across?.count ?? Math.min(GRID_COLUMNS, down.count);
    const label = (at) =>
      across ? String(slices.position(across, at)) : `${at * down.step < 0 ? "" : "+"}${at * down.step}`;
    const rows = Array.from({ length: Math.ceil(cells.length / width) }, (_, row) => [
      el("th", { scope: "row" }, String(slices.position(down, across ? row : row * width))),
      cells.slice(row * width, (row + 1) * width),
    ]);
    return table("Values", [td(""), Array.from({ length: width }, (_, at) => th(label(at)))], rows, "values");
  }

  #buttons() {
    const labels =
      this.axes.length === 2
        ? [
            ["Up", "Down"],
            ["Left", "Right"],
          ]
        : [["Previous", "Next"]];
    const buttons = this.axes.map(({ count }, axis) =>
      [-1, 1].map((direction, at) => {
        const offset = this.offsets[axis] + direction * this.limits[axis];
        const turn = () => this.turn(this.axes.map((_, other) => (other === axis ? direction : 0)));
        return button(labels[axis][at], turn, {
          id: labels[axis][at].toLowerCase(),
          enabled: offset >= 0 && offset < count,
        });
      }),
    );
    return el("div", { class: "row" }, buttons);
  }
}
