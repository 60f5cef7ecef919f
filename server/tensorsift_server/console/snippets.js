// A search as Python and as curl, to copy. Neither has the token, which both read from the environment.

import { methodUrl, token } from "./api.js";
import { button, el } from "./dom.js";

/** A string literal of both JSON and Python, with no character that is invisible or that a terminal acts on. */
const literal = (value) => escaped(JSON.stringify(value));
const escaped = (json) =>
  json.replace(
    /[\u007f-\u009f\u00ad\u061c\u200b-\u200f\u2028-\u202e\u2060-\u2069\ufeff]/g,
    (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );
const shellWord = (value) => `'${value.replaceAll("'", "'\\''")}'`;

export function snippets(method, request, details) {
  return el(
    "div",
    { class: "columns" },
    snippet("Python", python(request, details)),
    snippet("curl", curl(method, request)),
  );
}

function python({ table, k, column, where, exclude, columns }, { key, metric, grpcPort }) {
  const connection = [
    literal(`${location.hostname}:${grpcPort}`),
    token.get() && 'token=os.environ["TENSORSIFT_TOKEN"]',
    location.protocol === "https:" && "tls=True",
  ];
  let scoreName = "score";
  while (columns.names.includes(scoreName)) scoreName += "_";
  const options = [
    `k=${k}, column=${literal(column)}, metric=${literal(metric)}, exclude=[key]`,
    where && `where=${literal(where)}`,
    `columns=[${columns.names.map(literal).join(", ")}]`,
    scoreName !== "score" && `score_name=${literal(scoreName)}`,
  ];
  return [
    `${token.get() ? "import os\n" : ""}import tensorsift as ts`,
    `c = ts.connect(${connection.filter(Boolean).join(", ")})  # Or its published port.`,
    `table, key = c.table(${literal(table)}), ${exclude.strings ? literal(key) : BigInt(key)}`,
    "hits = table.search(",
    `    table.get([key], [${literal(column)}])[${literal(column)}][0],`,
    ...options.filter(Boolean).map((option) => `    ${option},`),
    ")",
    "print(hits)",
  ].join("\n");
}

/** The body comes on standard input, since a long vector would not fit in an argument. */
function curl(method, request) {
  const fields = Object.entries(request).filter(([, value]) => value !== undefined);
  return [
    `curl ${shellWord(methodUrl(method))} \\`,
    token.get() && '  -H "Authorization: Bearer $TENSORSIFT_TOKEN" \\',
    "  -H 'Content-Type: application/json' -d @- <<'JSON'",
    `{${fields.map(([name, value]) => `"${name}": ${literal(value)}`).join(",\n ")}}`,
    "JSON",
  ]
    .filter(Boolean)
    .join("\n");
}

function snippet(language, source) {
  const block = el("pre", { tabindex: 0, role: "group", "aria-label": language }, source);
  const outcome = el("span", { class: "muted", role: "status" });
  async function copy() {
    try {
      await navigator.clipboard.writeText(`${source}\n`);
      outcome.textContent = "Copied";
    } catch {
      // Over plain HTTP, browsers allow the clipboard only on loopback.
      getSelection().selectAllChildren(block);
      outcome.textContent = "Selected. Press Ctrl-C or ⌘C.";
    }
  }
  return el(
    "div",
    {},
    el(
      "div",
      { class: "row" },
      el("h3", {}, language),
      button("Copy", copy, { name: `Copy ${language}` }),
      outcome,
    ),
    block,
  );
}
