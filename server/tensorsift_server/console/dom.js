// Builds elements. A string that is given as a child is always text, never markup.

const SVG = "http://www.w3.org/2000/svg";

/** An element. Attributes named "on..." are listeners, `style` is an object, and false ones are left out. */
export function el(tag, attributes, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return filled(document.createElementNS(SVG, tag), attributes, children);
}

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") for (const pair of Object.entries(value)) node.style.setProperty(...pair);
    else if (value !== false) node.setAttribute(name, value);
  }
  return setChildren(node, children);
}

/** Replaces a node's children with these, which may be in lists. Empty ones are left out. */
export function setChildren(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return node;
}

/** A name or a cell. */
export const text = (value) => el("bdi", {}, value);
export const code = (value) => el("code", {}, value);
export const note = (...children) => el("p", { class: "muted" }, children);
export const state = (...children) => el("p", { class: "state", role: "status" }, children);
export const card = (title, ...children) =>
  el("section", { class: "card", "aria-label": title }, el("h2", {}, title), children);

/** A button. A disabled one keeps the focus, and one with an id gets it back when it is drawn again. */
export function button(label, action, { id = false, enabled = true, name = false } = {}) {
  const onclick = (event) => enabled && action(event);
  return el(
    "button",
    { type: "button", id, "aria-label": name, "aria-disabled": !enabled && "true", onclick },
    label,
  );
}

/** A form of one labelled input, which passes its value to `submit`. */
export function field(label, attributes, action, submit) {
  const input = el("input", {
    id: label.toLowerCase(),
    autocomplete: "off",
    autocapitalize: "off",
    spellcheck: "false",
    ...attributes,
  });
  const onsubmit = (event) => {
    event.preventDefault();
    submit(input.value);
  };
  return el(
    "form",
    { class: "row", onsubmit },
    el("label", { for: input.id }, label),
    input,
    el("button", { type: "submit" }, action),
  );
}

export function choice(label, values, chosen, change) {
  const options = values.map((value) => el("option", { value, selected: value === chosen }, String(value)));
  const id = label.toLowerCase().replaceAll(" ", "-");
  return [
    el("label", { for: id, class: "muted" }, label),
    el("select", { id, onchange: (event) => change(values[event.target.selectedIndex]) }, options),
  ];
}

/** Terms and their values. Those with no value are left out. */
export function facts(values, kind = "") {
  const given = Object.entries(values).filter(([, value]) => value);
  return el(
    "dl",
    { class: `facts ${kind}` },
    given.map(([term, value]) => el("div", {}, el("dt", {}, term), el("dd", {}, value))),
  );
}

/** A table that scrolls sideways by itself. `headings` are cells, and `rows` are lists of cells. */
export function table(label, headings, rows, kind = false) {
  const body = el(
    "tbody",
    {},
    rows.map((cells) => el("tr", {}, cells)),
  );
  const whole = el(
    "table",
    { class: kind, "aria-label": label },
    el("thead", {}, el("tr", {}, headings)),
    body,
  );
  return el(
    "div",
    { class: "scroll", tabindex: 0, role: "group", "aria-label": `${label}, scrollable` },
    whole,
  );
}

export const th = (content, kind = false) => el("th", { scope: "col", class: kind }, content);
export const td = (content, kind = false) => el("td", { class: kind }, content);
