// "Find similar": a search for one row's vector, with its timing and the same request as code.

import { call, timedCall } from "./api.js";
import { cell, isVector, keyColumn, numbersOf, rowsTable } from "./columns.js";
import { button, choice, el, note, setChildren, state } from "./dom.js";
import { show } from "./elements.js";
import * as format from "./format.js";
import { Panel } from "./panel.js";
import { remember } from "./route.js";
import { snippets } from "./snippets.js";

const SEARCH = "TableService/SearchRows";
const METRICS = ["cosine", "dot", "l2"];
const COUNTS = [1, 5, 10, 25];

export class Similar {
  #info;
  #columns;
  #panel;
  #heading = el("h2", { tabindex: -1 });
  #options;
  #key;
  #where;
  #opener;

  /** `columns` are those to show. */
  constructor(info, columns, signal, hint) {
    const vectors = info.columns.filter(isVector).map(({ name }) => name);
    this.#info = info;
    this.#columns = columns;
    this.#panel = new Panel("similar rows", signal, hint);
    this.#options = { column: vectors[0], metric: METRICS[0], k: 5 };
    const setting = (label, name, values) =>
      choice(label, values, this.#options[name], (value) => {
        this.#options[name] = value;
        this.#search();
      });
    const controls = [
      vectors.length > 1 && setting("Vector", "column", vectors),
      setting("Metric", "metric", METRICS),
      setting("Hits", "k", COUNTS),
    ];
    this.node = el(
      "section",
      { class: "card", "aria-label": "Similar rows", hidden: true },
      el(
        "div",
        { class: "row spread" },
        this.#heading,
        el(
          "div",
          { class: "row" },
          controls,
          button("Close", () => this.#close()),
        ),
      ),
      this.#panel.node,
    );
  }

  find(key, where, takesFocus) {
    [this.#key, this.#where] = [key, where];
    remember({ like: key });
    setChildren(this.#heading, "Similar to ", cell(key));
    this.node.hidden = false;
    if (takesFocus) {
      if (!this.node.contains(document.activeElement)) this.#opener = document.activeElement;
      this.#heading.focus();
    }
    this.#search();
  }

  refilter(where) {
    if (!this.node.hidden) this.find(this.#key, where, false);
  }

  #close() {
    remember({ like: undefined });
    this.#panel.clear();
    this.node.hidden = true;
    (this.#opener?.isConnected ? this.#opener : document.getElementById("filter")).focus();
  }

  #search() {
    const [table, key, where, { column, metric, k }] = [
      this.#info.name,
      this.#key,
      this.#where,
      this.#options,
    ];
    const keys = keyColumn(this.#info, key);
    this.#panel.load(async (loading) => {
      const [row, server] = await Promise.all([
        call(
          "TableService/GetRows",
          { table, keys, columns: { names: [...this.#columns.names, column] }, readable: true },
          loading,
        ),
        call("TensorService/GetServerInfo", {}, loading),
      ]);
      const [origin, vector] = [row.columns.slice(0, -1), row.columns.at(-1).tensor];
      // The server rounds a query to float32, unless its table is wider, so further digits would change nothing.
      const floats = numbersOf(vector).map((value) =>
        Number(show(value, vector.dtype === "DTYPE_FLOAT64" ? "float64" : "float32")),
      );
      const request = {
        table,
        k,
        column,
        metric: `METRIC_${metric.toUpperCase()}`,
        where,
        exclude: keys,
        columns: this.#columns,
        readable: true,
        query: { floats },
      };
      const { reply, seconds, serverSeconds } = await timedCall(SEARCH, request, loading);
      const hits = rowsTable("Similar rows", reply.columns, {
        similar: (other) => this.find(other, this.#where, true),
        scores: reply.scores,
        origin,
      });
      const inServer = serverSeconds ? `${format.duration(serverSeconds)} in the server, and ` : "";
      const scope = where ? "the rows that pass the filter" : "every row";
      return [
        note(`An exact search of ${scope} took ${inServer}${format.duration(seconds)} from this page.`),
        hits ??
          state(
            where
              ? "No other row passes the filter. Loosen it, or clear it."
              : "The table has no other row. Add some.",
          ),
        snippets(SEARCH, request, { key, metric, grpcPort: server.grpcPort }),
      ];
    });
  }
}
