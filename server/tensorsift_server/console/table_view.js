// One table: its schema, its rows under a filter, and the rows that are similar to one of them.

import { call } from "./api.js";
import { isShown, isVector, rowsTable, typeName } from "./columns.js";
import { button, card, choice, code, el, field, note, state, table, td, text, th } from "./dom.js";
import * as format from "./format.js";
import { Panel } from "./panel.js";
import { href, remember } from "./route.js";
import { Similar } from "./similar.js";

const PAGE_SIZES = [1, 10, 25, 100];
const HINT = [
  "A filter is a Python expression over the columns, such as ",
  code("year >= 2020 and 'red' in tags"),
  ". Clear it to see every row.",
];

export function tableView(settings, signal) {
  const page = new Panel("the table", signal);
  const name = settings.name ?? "";
  page.load(async (loading) =>
    drawTable((await call("TableService/GetTable", { table: name }, loading)).table, settings, signal),
  );
  return [text(name), page.node];
}

function drawTable(info, settings, signal) {
  const rows = new Panel("the rows", signal, HINT);
  const columns = { names: info.columns.filter(isShown).map(({ name }) => name) };
  const similar = info.columns.some(isVector) && new Similar(info, columns, signal, HINT);
  let where = settings.where?.trim() || undefined;
  let limit = 25;

  function showRows(offset) {
    remember({ where, offset: offset || undefined });
    rows.load(async (loading) => {
      const reply = await call(
        "TableService/ListRows",
        { table: info.name, where, columns, limit, offset, readable: true },
        loading,
      );
      const total = Number(reply.total ?? 0);
      if (!total && where) return state("No row passes this filter. Loosen it, or clear it.");
      if (!total)
        return state(
          "This table has no rows yet. Add some with ",
          code("tensorsift table import NAME FILE"),
          ".",
        );
      const drawn = rowsTable("Rows", reply.columns, {
        similar: similar && ((key) => similar.find(key, where, true)),
      });
      const range = `Rows ${format.count(offset + 1)} to ${format.count(Math.min(total, offset + limit))} of ${format.count(total)}`;
      return [
        drawn ?? state(`There are only ${format.plural(total, "row")} now. Go back a page.`),
        el(
          "div",
          { class: "row" },
          button("Previous", () => showRows(Math.max(0, Math.min(offset, total) - limit)), {
            id: "previous",
            enabled: offset > 0,
          }),
          button("Next", () => showRows(offset + limit), { id: "next", enabled: offset + limit < total }),
          drawn && el("span", { class: "muted", role: "status" }, range),
        ),
      ];
    });
    first = offset;
  }

  function filter(expression) {
    where = expression.trim() || undefined;
    showRows(0);
    if (similar) similar.refilter(where);
  }

  let first = /^\d{1,15}$/.test(settings.offset) ? Number(settings.offset) : 0;
  showRows(first);
  if (similar && settings.like !== undefined) similar.find(settings.like, where, false);
  const resize = (size) => {
    limit = size;
    showRows(first);
  };
  return [
    note(`${format.plural(info.rows ?? 0, "row")}, ${format.size(info.storedBytes)}, on ${info.device}`),
    schema(info),
    field(
      "Filter",
      { value: where ?? "", placeholder: "Such as year >= 2020 and 'red' in tags" },
      "Apply",
      filter,
    ),
    similar && similar.node,
    card(
      "Rows",
      rows.node,
      el("div", { class: "row" }, choice("Rows a page", PAGE_SIZES, limit, resize)),
      !similar &&
        note("To find similar rows, a table needs a vector column: floats, with one length for every row."),
    ),
  ];
}

function schema(info) {
  const rows = info.columns.map((column) => [
    td(text(column.name)),
    td(typeName(column)),
    td(
      column.name === info.key
        ? "Key"
        : isVector(column)
          ? "Vector"
          : !isShown(column) && "Too large for the rows below",
    ),
    td(
      column.tensor &&
        el(
          "a",
          { href: href("tensor", { name: column.tensor.name }), "aria-label": `Values of ${column.name}` },
          "Values",
        ),
    ),
  ]);
  const drawn = table("Schema", [th("Column"), th("Type"), th("Role"), th("Tensor")], rows);
  const summary = el(
    "summary",
    {},
    "Schema ",
    el("span", { class: "muted" }, format.plural(rows.length, "column")),
  );
  return el("details", { class: "card", open: rows.length <= 12 }, summary, drawn);
}
