// The view and its settings live in the URL's fragment, such as #/table?name=docs, so any page can be linked to.

export function current() {
  const [, view = "", query = ""] = location.hash.match(/^#\/(\w*)\??(.*)$/) ?? [];
  return { view, settings: Object.fromEntries(new URLSearchParams(query)) };
}

export function href(view, settings = {}) {
  const query = String(
    new URLSearchParams(Object.entries(settings).filter(([, value]) => value !== undefined)),
  );
  return `#/${view}${query && "?"}${query}`;
}

/** Records changed settings without drawing the view again. An undefined one is removed. */
export function remember(changes) {
  const { view, settings } = current();
  history.replaceState(null, "", href(view, { ...settings, ...changes }));
}
