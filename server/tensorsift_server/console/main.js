// Shows the view that the URL names, or asks for a token.

import { token } from "./api.js";
import { code, el, field, note, setChildren } from "./dom.js";
import { tablesView, tensorsView } from "./list_views.js";
import { current, href } from "./route.js";
import { serverView } from "./server_view.js";
import { tableView } from "./table_view.js";
import { tensorView } from "./tensor_view.js";

/** Each view's function, which gives its title and then its content, and the tab that it is under. */
const VIEWS = new Map([
  ["server", [serverView, "server"]],
  ["tensors", [tensorsView, "tensors"]],
  ["tensor", [tensorView, "tensors"]],
  ["tables", [tablesView, "tables"]],
  ["table", [tableView, "tables"]],
]);

const main = document.querySelector("main");
const forget = document.getElementById("forget-token");
let shown = new AbortController();

/** Ends the calls of the view that is shown, and returns the signal for the next one. */
function leave() {
  shown.abort();
  shown = new AbortController();
  forget.hidden = !token.get();
  return shown.signal;
}

function showView(takesFocus) {
  const { view, settings } = current();
  const [draw, tab] = VIEWS.get(view) ?? VIEWS.get("server");
  for (const link of document.querySelectorAll("nav a"))
    link.ariaCurrent = link.hash === href(tab) ? "page" : null;
  const [title, ...content] = draw(settings, leave());
  const heading = el("h1", { tabindex: -1 }, title);
  setChildren(main, heading, content);
  document.title = `${heading.textContent} · tensorsift`;
  if (takesFocus) heading.focus();
}

function askForToken(problem) {
  token.forget();
  leave();
  const submit = (typed) => {
    if (!/^[!-~]+$/.test(typed.trim()))
      return askForToken("A token is one word of printable ASCII. Paste only the first word of its line.");
    token.set(typed.trim());
    return showView(true);
  };
  const form = field("Token", { type: "password" }, "Connect", submit);
  setChildren(
    main,
    el(
      "section",
      { class: "card sign-in" },
      el("h1", {}, "This server needs a token"),
      note(
        "Paste one from its ",
        code("--token-file"),
        ". A read token is enough. It is kept until this tab closes.",
      ),
      problem && el("p", { class: "bad", role: "alert" }, problem),
      form,
    ),
  );
  form.elements.token.focus();
}

addEventListener("hashchange", () => showView(true));
addEventListener("unauthenticated", () =>
  askForToken(token.get() && "The server does not know that token. Check it, or ask for a new one."),
);
forget.addEventListener("click", () => {
  token.forget();
  showView(true);
});
showView(false);
