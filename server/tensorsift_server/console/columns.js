// A table's columns: their types, and their cells as elements.

import { button, el, table, td, text, th } from "./dom.js";
import { dtypeName, elementCount, isFloat, show } from "./elements.js";
import * as format from "./format.js";

const MAX_NUMBERS = 16; // A column with more in each row is left out of the rows.
const CLIPPED_CHARACTERS = 160;

const kindOf = ({ kind = "" }) => kind.replace("COLUMN_KIND_", "").toLowerCase();
export const isVector = (column) =>
  kindOf(column) === "number" && isFloat(dtypeName(column.dtype)) && column.shape?.length === 1;
export const isShown = (column) => !isVector(column) && elementCount(column.shape) <= MAX_NUMBERS;
export const numbersOf = (tensor = {}) => tensor.floats ?? tensor.ints ?? tensor.uints ?? tensor.bools ?? [];

export function typeName(column) {
  const dtype = column.dtype && dtypeName(column.dtype);
  const names = {
    number: column.shape ? dtype + format.shape(column.shape) : dtype,
    timestamp: column.timeUnit === "TIME_UNIT_DAY" ? "date" : "timestamp",
    string: "string",
    list: "empty lists",
    integer_list: `list of ${dtype}`,
    string_list: "list of strings",
  };
  return names[kindOf(column)] ?? "no values yet";
}

/** A column of one key, which is given as text. */
export function keyColumn(info, key) {
  const column = info.columns.find(({ name }) => name === info.key);
  if (kindOf(column) !== "number") return { strings: [key] };
  return { tensor: { [column.dtype === "DTYPE_UINT64" ? "uints" : "ints"]: [key] } };
}

/** The text of each cell of a readable column, or null. */
function cellsOf(column, rows) {
  const dtype = column.tensor?.dtype && dtypeName(column.tensor.dtype);
  const items = column.strings ?? numbersOf(column.tensor).map((value) => show(value, dtype));
  let taken = 0;
  const nested = ([extent, ...rest]) =>
    extent ? `[${Array.from({ length: Number(extent) }, () => nested(rest)).join(", ")}]` : items[taken++];
  return Array.from({ length: rows }, (_, row) => {
    const list = column.lengths && items.slice(taken, (taken += Number(column.lengths[row])));
    const cell = list
      ? `[${(column.strings ? list.map((item) => JSON.stringify(item)) : list).join(", ")}]`
      : nested(column.tensor?.shape?.slice(1) ?? []);
    return column.nulls?.[row] ? null : cell;
  });
}

/**
 * A reply's rows, or nothing if it has none. `similar(key)` adds a button to each, and `scores` a column.
 * `origin` has the columns of the row that was searched for, which then comes first.
 */
export function rowsTable(label, columns, { similar, scores, origin }) {
  const cells = cellsOfAll(columns);
  if (!cells[0].length) return undefined;
  const kinds = columns.map((column) => kindOf(column) === "number" && "number");
  const scoreCells = scores && cellsOf({ tensor: scores }, cells[0].length);
  const arranged = (action, [key, ...others], score) => [similar && action, key, scores && score, others];
  const drawRow = (own, row) => own.map((column, at) => td(cell(column[row]), kinds[at]));
  const names = columns.map(({ name }, at) => th(text(name), kinds[at]));
  const rows = cells[0].map((key, row) => {
    const name = `Find similar to ${key.slice(0, CLIPPED_CHARACTERS)}`;
    const action = button("Find similar", () => similar(key), { name });
    return arranged(td(action, "action"), drawRow(cells, row), td(scoreCells?.[row], "number"));
  });
  if (origin) rows.unshift(arranged(td("This row", "origin"), drawRow(cellsOfAll(origin), 0), td("")));
  return table(label, arranged(td(""), names, th("Score", "number")), rows);
}

function cellsOfAll(columns) {
  const rows = (columns[0].strings ?? numbersOf(columns[0].tensor)).length;
  return columns.map((column) => cellsOf(column, rows));
}

/** A cell's text. A long one is clipped until it is asked for. */
export function cell(value) {
  if (value === null) return el("span", { class: "null" }, "null");
  if (value.length <= CLIPPED_CHARACTERS) return text(value);
  const clipped = text(`${value.slice(0, CLIPPED_CHARACTERS).replace(/[\ud800-\udbff]$/, "")}…`);
  const short = clipped.textContent;
  const toggle = button("More", () => {
    const isShort = toggle.textContent === "More";
    clipped.textContent = isShort ? value : short;
    toggle.textContent = isShort ? "Less" : "More";
  });
  return [clipped, " ", toggle];
}
