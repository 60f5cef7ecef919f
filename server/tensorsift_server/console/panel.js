// A part of a view that loads by itself, with its loading and failed states.

import { button, el, setChildren, state } from "./dom.js";

/** What to do about a failure, by its reason or else its code. */
const ADVICE = {
  NO_SUCH_TENSOR: "It may have expired or been deleted. Look for it under Tensors.",
  NO_SUCH_TABLE: "It may have been deleted. Look for it under Tables.",
  NO_SUCH_KEY: "The row may have been deleted. Choose another.",
  REPLY_TOO_LARGE: "These rows are too large for one reply. Show fewer at a time.",
  MEMORY_FULL: "The server has little memory free. Ask for less, such as a small slice, or delete something.",
  unreachable: "Check that the server is running with --http-listen, and try again.",
  permission_denied: "Use a token that covers this name.",
  resource_exhausted: "The server is busy. Wait a moment, and try again.",
  unavailable: "Wait a moment, and try again.",
  data_loss: "Store it again, or restore it from a backup.",
};

/** `hint` is the advice for a mistake in what was typed. */
export function failure(error, hint, ...children) {
  const isMistake = error.code === "invalid_argument" || error instanceof SyntaxError;
  const advice =
    ADVICE[error.reason] ??
    ADVICE[error.code] ??
    ((isMistake && hint) || "Try again. If it fails again, see the server's log.");
  const problem = error.message.replace(/^[a-z]+ /, (word) => word[0].toUpperCase() + word.slice(1));
  return el(
    "div",
    { class: "failure", role: "alert" },
    el("p", {}, `${problem}.`),
    el("p", {}, advice),
    children,
  );
}

export class Panel {
  node = el("div", { tabindex: -1 });
  #subject;
  #view;
  #hint;
  #loading;
  #hasContent = false;

  /** `view` is the signal that ends when the user leaves. */
  constructor(subject, view, hint) {
    this.#subject = subject;
    this.#view = view;
    this.#hint = hint;
  }

  /** Shows what `draw(signal)` gives, unless a later load overtakes it. Old content stays meanwhile, dimmed. */
  async load(draw) {
    this.#loading?.abort();
    this.#loading = new AbortController();
    const signal = AbortSignal.any([this.#view, this.#loading.signal]);
    if (!this.#hasContent)
      this.#show(state(`Loading ${this.#subject}… If this lasts, check the server under Server.`));
    this.node.ariaBusy = "true";
    const content = await draw(signal).catch((error) => error);
    if (signal.aborted) return;
    this.#hasContent = !(content instanceof Error);
    this.#show(
      this.#hasContent
        ? content
        : failure(
            content,
            this.#hint,
            button("Try again", () => this.load(draw)),
          ),
    );
    this.node.ariaBusy = "false";
  }

  clear() {
    this.#loading?.abort();
    this.#hasContent = false;
    this.node.ariaBusy = "false";
    this.node.replaceChildren();
  }

  /** Keeps the focus on the control with the same id, or else on the panel. */
  #show(content) {
    const focused = this.node.contains(document.activeElement) && document.activeElement;
    setChildren(this.node, content);
    if (focused) (document.getElementById(focused.id || null) ?? this.node).focus({ preventScroll: true });
  }
}
