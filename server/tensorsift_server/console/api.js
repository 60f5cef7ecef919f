// Calls the server by the Connect protocol, with the token that this tab has been given.

const TOKEN_KEY = "tensorsift token";

export const token = {
  get: () => sessionStorage.getItem(TOKEN_KEY),
  set: (value) => sessionStorage.setItem(TOKEN_KEY, value),
  forget: () => sessionStorage.removeItem(TOKEN_KEY),
};

/** A call that failed. `code` is Connect's, or "unreachable". */
export class CallError extends Error {
  constructor(code, message, reason = "") {
    super(message);
    this.code = code;
    this.reason = reason;
  }
}

/** The URL of a method such as "TableService/GetRows". It is relative, so a proxy may add a prefix. */
export function methodUrl(method) {
  return new URL(`tensorsift.v1.${method}`, document.baseURI).href;
}

export async function call(method, request, signal) {
  return (await timedCall(method, request, signal)).reply;
}

/** The reply, and the seconds that it took in all and in the server. */
export async function timedCall(method, request, signal) {
  const headers = { "Content-Type": "application/json" };
  if (token.get()) headers.Authorization = `Bearer ${token.get()}`;
  const began = performance.now();
  const [response, text] = await exchange(methodUrl(method), {
    method: "POST",
    headers,
    body: JSON.stringify(request),
    signal,
  });
  const seconds = (performance.now() - began) / 1000;
  if (!response.headers.get("Content-Type")?.startsWith("application/json")) {
    throw new CallError(
      "unreachable",
      `something in front of the server answered with HTTP ${response.status}`,
    );
  }
  signal.throwIfAborted();
  const reply = JSON.parse(text);
  if (!response.ok) {
    if (reply.code === "unauthenticated") dispatchEvent(new Event("unauthenticated"));
    throw new CallError(reply.code, reply.message, reply.details?.[0]?.debug?.reason);
  }
  const serverSeconds = response.headers.get("Server-Timing")?.match(/call;dur=([\d.]+)/)?.[1] / 1000;
  return { reply, seconds, serverSeconds };
}

/** Why the server is not ready, or "" if it is. */
export async function unready(signal) {
  const [response, text] = await exchange("healthz", { signal });
  return response.ok ? "" : text.trim();
}

async function exchange(url, options) {
  try {
    const response = await fetch(url, options);
    return [response, await response.text()];
  } catch (error) {
    throw options.signal.aborted ? error : new CallError("unreachable", "the server does not answer");
  }
}
