// The server: its calls and its devices, polled every second.

import { call, unready } from "./api.js";
import { card, code, el, facts, note, setChildren, state } from "./dom.js";
import * as format from "./format.js";
import { failure } from "./panel.js";
import { legend, timeChart } from "./plots.js";

const POLL_MILLISECONDS = 1000;
const HISTORY_SECONDS = 60;
const USES = {
  stored: "The elements of stored tensors",
  working: "Calls in flight, bookkeeping and room to grow",
  images: "Overwritten rows that long reads still need",
  derived: "Key indexes and search shadows, which are evicted when needed",
  pooled: "Idle buffers, which are freed when needed",
};

export function serverView(_, signal) {
  const [problem, content] = [el("div", {}), el("div", {}, state("Loading the server's state…"))];
  let history = [];

  async function poll() {
    try {
      const [info, cause] = await Promise.all([
        call("TensorService/GetServerInfo", {}, signal),
        unready(signal),
      ]);
      history = info.calls ? extended(history, totalsOf(info.calls)) : [];
      setChildren(problem);
      setChildren(content, summary(info, cause), info.calls ? activity(history) : confined(), devices(info));
    } catch (error) {
      if (signal.aborted) return;
      // An alert that is drawn again is read out again.
      if (!problem.firstChild)
        setChildren(problem, failure(error, "", note("This page tries again every second.")));
      setChildren(content);
    }
    if (!signal.aborted) setTimeout(poll, POLL_MILLISECONDS);
  }

  poll();
  return ["Server", problem, content];
}

function totalsOf({ uptimeSeconds, buckets = [], failed = 0 }) {
  const counts = new Map(buckets.map(({ maxSeconds, count }) => [maxSeconds, Number(count)]));
  return {
    time: uptimeSeconds,
    counts,
    calls: [...counts.values()].reduce((a, b) => a + b, 0),
    failed: Number(failed),
  };
}

/** The recent totals, and then these. A server that has restarted starts afresh. */
function extended(history, totals) {
  const last = history.at(-1);
  if (last && (last.time >= totals.time || last.calls > totals.calls)) return [totals];
  return [...history.filter(({ time }) => time >= totals.time - HISTORY_SECONDS), totals];
}

/** A bound on the latency of this share of the calls between two totals, or NaN if there were none. */
function percentile(before, after, share) {
  let left = Math.ceil((after.calls - before.calls) * share);
  for (const [seconds, count] of left ? after.counts : []) {
    if ((left -= count - (before.counts.get(seconds) ?? 0)) <= 0) return seconds;
  }
  return NaN;
}

function summary(info, cause) {
  const status = el("span", { class: cause ? "bad" : "good" }, cause ? `Not ready: ${cause}` : "Ready");
  const storage = info.durable ? "Kept on disk" : "In memory only";
  const uptime = info.calls && format.duration(info.calls.uptimeSeconds);
  return facts({
    Status: status,
    Version: info.version,
    Tensors: storage + (info.readOnly ? ", read-only" : ""),
    "Up for": uptime,
  });
}

function activity(history) {
  const [first, now] = [history[0], history.at(-1)];
  const series = (kind, label, measure) => ({
    kind,
    label,
    points: history.slice(1).map((after, at) => [now.time - after.time, measure(history[at], after)]),
  });
  const rate = (total) => (before, after) => (after[total] - before[total]) / (after.time - before.time);
  const rates = [series("first", "All", rate("calls")), series("failed", "Failed", rate("failed"))];
  const shares = [
    ["first", "Median", 0.5],
    ["second", "99th percentile", 0.99],
  ];
  const latencies = shares.map(([kind, label, share]) =>
    series(kind, label, (before, after) => percentile(before, after, share)),
  );
  const overall = shares.map(([, label, share]) => [
    label,
    now.calls > first.calls ? format.duration(percentile(first, now, share)) : "–",
  ]);
  const latest = history.length > 1 ? format.rounded(rates[0].points.at(-1)[1]) : "–";
  return el(
    "div",
    { class: "columns" },
    card(
      "Calls a second",
      facts(
        { Now: latest, "Calls in all": format.count(now.calls), "Failed in all": format.count(now.failed) },
        "headline",
      ),
      timeChart("Calls a second over the last minute", rates, HISTORY_SECONDS, format.rounded),
      !now.calls &&
        note("No call has come yet. Run ", code("tensorsift demo --server HOST:PORT"), " to make some."),
    ),
    card(
      "Latency",
      facts(Object.fromEntries(overall), "headline"),
      timeChart("Latency over the last minute", latencies, HISTORY_SECONDS, format.duration),
    ),
  );
}

function confined() {
  return card(
    "Calls",
    note(
      "This token is confined to a prefix, so it sees neither calls nor memory in use. Use one with no prefix for those.",
    ),
  );
}

function devices(info) {
  const drawn = info.devices.map(({ name, description, fault, memoryLimit, memoryUsed, memoryByUse }) => {
    const uses = Object.keys(memoryByUse ? USES : {}).map((use) => [use, Number(memoryByUse[use] ?? 0)]);
    const parts = uses.map(
      ([use, bytes]) =>
        bytes && el("span", { class: use, style: { width: `${(100 * bytes) / memoryLimit}%` } }),
    );
    const used = memoryByUse
      ? `${format.size(memoryUsed)} of ${format.size(memoryLimit)} in use`
      : `A budget of ${format.size(memoryLimit)}`;
    return [
      el(
        "div",
        { class: "row spread" },
        el("h3", {}, name, " ", el("span", { class: "muted" }, description)),
        !fault && used,
      ),
      fault && el("p", { class: "bad" }, `Out of service: ${fault}. See the server's log.`),
      memoryByUse && [
        el("div", { class: "meter" }, parts),
        legend(uses.map(([use, bytes]) => [use, `${use} ${format.size(bytes)}`, USES[use]])),
      ],
    ];
  });
  return card("Devices", drawn);
}
