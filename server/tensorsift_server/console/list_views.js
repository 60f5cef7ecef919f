// The lists of tensors and of tables, with a search box and pages.

import { call } from "./api.js";
import { button, code, el, field, state, table, td, text, th } from "./dom.js";
import { byteCount, dtypeName } from "./elements.js";
import * as format from "./format.js";
import { Panel } from "./panel.js";
import { href, remember } from "./route.js";

const PAGE_SIZE = 25;
const TYPING_MILLISECONDS = 150;

const link = (view, name) => td(el("a", { href: href(view, { name }) }, text(name)));

export function tensorsView(settings, signal) {
  const row = (info) => [
    link("tensor", info.name),
    td(dtypeName(info.dtype)),
    td(format.shape(info.shape)),
    td(format.size(byteCount(info)), "number"),
    td(info.device),
    td(info.expireTime && format.moment(info.expireTime)),
  ];
  return listView(settings, signal, {
    title: "Tensors",
    method: "TensorService/ListTensors",
    command: "tensorsift put FILE",
    headings: () => [th("Name"), th("Dtype"), th("Shape"), th("Size", "number"), th("Device"), th("Expires")],
    row,
  });
}

export function tablesView(settings, signal) {
  const cells = ({ table: info }) => [
    td(format.count(info.rows), "number"),
    td(format.count(info.columns.length), "number"),
    td(format.size(info.storedBytes), "number"),
    td(info.device),
  ];
  const problem = (error) => el("td", { class: "bad", colspan: 4 }, text(error.message));
  return listView(settings, signal, {
    title: "Tables",
    method: "TableService/ListTables",
    command: "tensorsift table import NAME FILE --key COLUMN",
    headings: () => [
      th("Name"),
      th("Rows", "number"),
      th("Columns", "number"),
      th("Size", "number"),
      th("Device"),
    ],
    row: async (name, loading) => [
      link("table", name),
      await call("TableService/GetTable", { table: name }, loading).then(cells, problem),
    ],
  });
}

function listView(settings, signal, { title, method, command, headings, row }) {
  const noun = title.toLowerCase();
  const panel = new Panel(noun, signal);

  /** The server scans only so many names for one reply, so a page may take several. */
  async function fetchPage(contains, pageToken, loading) {
    const items = [];
    do {
      const reply = await call(method, { contains, pageToken, pageSize: PAGE_SIZE - items.length }, loading);
      items.push(...(reply[noun] ?? []));
      pageToken = reply.nextPageToken;
    } while (pageToken && items.length < PAGE_SIZE);
    return [items, pageToken];
  }

  /** `tokens` has the token of each page after the first, up to the one to show. */
  function show(contains, tokens) {
    panel.load(async (loading) => {
      const [items, next] = await fetchPage(contains, tokens.at(-1), loading);
      if (!items.length && !tokens.length) {
        if (contains)
          return state("No name contains “", text(contains), "”. Shorten the search, or clear it.");
        return state(
          `There are no ${noun} yet, or none that this token may see. Add some with `,
          code(command),
          ".",
        );
      }
      const rows = await Promise.all(items.map((item) => row(item, loading)));
      return [
        rows.length ? table(title, headings(), rows) : state(`There are no more ${noun}. Go back a page.`),
        el(
          "div",
          { class: "row" },
          button("Previous", () => show(contains, tokens.slice(0, -1)), {
            id: "previous",
            enabled: tokens.length > 0,
          }),
          button("Next", () => show(contains, [...tokens, next]), { id: "next", enabled: Boolean(next) }),
          el("span", { class: "muted" }, `Page ${tokens.length + 1}`),
        ),
      ];
    });
  }

  let typing;
  function search(contains) {
    clearTimeout(typing);
    if (signal.aborted) return;
    remember({ search: contains || undefined });
    show(contains, []);
  }
  const oninput = ({ target }) => {
    clearTimeout(typing);
    typing = setTimeout(search, TYPING_MILLISECONDS, target.value);
  };

  const contains = settings.search ?? "";
  show(contains, []);
  const box = field(
    "Search",
    { type: "search", value: contains, placeholder: "Any part of a name", oninput },
    "Find",
    search,
  );
  return [title, el("section", { class: "card" }, box, panel.node)];
}
