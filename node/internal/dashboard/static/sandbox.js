// @ts-check
// The view of one sandbox.
/** @import { Failures, LogEntry, Logs, SandboxPage, Tally } from "./types.js" */
/** @import { Sample } from "./parts.js" */

import { byID, el, render, table } from "./dom.js";
import { ago, bytes, clock, count, span, took } from "./format.js";
import { alertMissing, poll } from "./node.js";
import { access, askedBriefly, facts, hasFailed, labels, portLink, rateOf, requestTable, state, stateOf } from "./parts.js";

const rowEvery = 2000; // ms
const logsEvery = 4000;
const bars = 60;
const barWidths = [1000, 5000, 15_000, 60_000, 300_000, 1_800_000];
const maxRows = 10;

/**
 * @param {{value: number, failed?: number, title: string}[]} values oldest first, and at most bars
 * @param {(peak: number) => string} describePeak
 * @param {string} start
 */
function chart(values, describePeak, start) {
  const peak = Math.max(0, ...values.map((v) => v.value));
  const rects = values.flatMap(({ value, failed = 0, title }, i) => Object.entries({ served: value, failed }).filter(([, n]) => n).map(([kind, n]) => {
    const height = Math.max(2, (100 * n) / peak);
    const box = { class: kind, x: `${bars - values.length + i}`, y: `${100 - height}`, width: "0.8", height: `${height}` };
    return el("rect", box, el("title", "", title));
  }));
  return el("div", "card chart",
    el("p", "dim", peak ? describePeak(peak) : "None."),
    el("svg", { viewBox: `0 0 ${bars} 100`, preserveAspectRatio: "none", role: "img", "aria-label": describePeak(peak) }, ...rects),
    el("p", "dim axis", el("span", "", start), el("span", "", "now")));
}

/**
 * Charts the requests by the narrowest bars that hold them all.
 * @param {Logs} logs
 * @param {number} now
 */
function drawRate({ entries, more }, now) {
  const ages = entries.map((e) => Math.max(0, now - Date.parse(e.time)));
  const width = barWidths.find((w) => w * bars > Math.max(0, ...ages)) ?? Math.max(...barWidths);
  const byBar = Map.groupBy(entries, (_, i) => Math.floor(ages[i] / width));
  const values = Array.from({ length: bars }, (_, i) => {
    const own = byBar.get(bars - 1 - i) ?? [];
    const failed = own.filter(hasFailed).length;
    return { value: own.length, failed, title: `${clock(now - (bars - i) * width)}: ${own.length} requests, of which ${failed} failed` };
  });
  render(byID("request-span"), entries.length ? `the ${more ? "latest " : ""}${count(entries.length)} that the edges remember` : "");
  render(byID("rate"), chart(values, (peak) => `Up to ${count(peak)} in ${span(width)}; failures are red`, ago(bars * width)));
}

/** @param {LogEntry} e */
function egressRow(e) {
  const tone = e.verdict === "refused" ? "bad" : e.verdict === "reported" || hasFailed(e) ? "warn" : "good";
  // An edge logs each request to which it has added a secret.
  const request = e.method ? el("div", "dim", askedBriefly(e), ` ${e.status ?? ""}`) : "";
  return el("tr", { "data-key": `${e.node} ${e.time}` },
    el("td", "dim", clock(e.time)),
    el("td", "wrap", el("bdi", "", e.host ?? e.address ?? "–"), e.host && e.address ? el("span", "dim", ` ${e.address}`) : "", request),
    el("td", "number", String(e.port ?? "–")),
    el("td", "", e.protocol ?? ""),
    el("td", "", state(tone, e.verdict === "allowed" && hasFailed(e) ? "failed" : (e.verdict ?? "failed"))),
    el("td", "wrap", e.message ?? e.error ?? e.rule ?? ""),
    el("td", "number", bytes(e.bytes_out ?? 0)),
    el("td", "number", bytes(e.bytes_in ?? 0)),
    el("td", "number", took(e.duration_ms)));
}

/** @param {string} id */
export function startSandbox(id) {
  byID("more-failures").setAttribute("href", `?${new URLSearchParams({ failures: id })}`);
  /** @type {SandboxPage | undefined} */
  let page;
  /** @type {Tally[]} */
  let tallies = [];
  const isPlaced = () => !!page?.sandboxes[0]?.worker;
  function drawSummary() {
    if (!page) return;
    const [sandbox] = page.sandboxes;
    if (!sandbox) return render(byID("summary"), el("h2", "title", id), el("p", "card none", "No sandbox has this id now. What follows is of one that was deleted, or of an app."));
    const ports = sandbox.ports.map((p) => el("tr", { "data-key": String(p.port) },
      el("td", "name", p.port ? String(p.port) : "others"),
      el("td", "", p.protocol),
      el("td", "", access(p)),
      el("td", "wrap", p.url ? portLink(p, p.url) : el("span", "dim", "–"))));
    render(byID("summary"),
      el("h2", "title", id, stateOf(sandbox, tallies)),
      el("div", "pair",
        facts({
          Project: sandbox.project,
          App: sandbox.app,
          Worker: sandbox.worker,
          Target: sandbox.target,
          Totals: `${bytes(sandbox.bytes_in)} in, ${bytes(sandbox.bytes_out)} out`,
          Outbound: sandbox.egress_out + sandbox.egress_in ? `${bytes(sandbox.egress_out)} sent, ${bytes(sandbox.egress_in)} received` : "",
          Active: sandbox.last_active ? ago(page.now - sandbox.last_active) : "never",
          "Visitors from": sandbox.allow_from.join(", "),
          "Outbound policy": sandbox.egress && el("code", "", sandbox.egress),
          Labels: labels(sandbox),
        }),
        table(["Port", "Protocol", "Access", "URL"], ports, "It publishes no port.")));
  }

  /** @type {Sample[]} */
  const samples = [];
  /** @type {{value: number, title: string, now: number}[]} */
  let history = [];
  let clockOffset = 0; // the node's clock minus the browser's
  poll("sandbox", () => ({ id }), rowEvery, (/** @type {SandboxPage} */ answer) => {
    const wasNowhere = page && !isPlaced();
    page = answer;
    if (wasNowhere && isPlaced()) for (const refresh of refreshEgress) refresh();
    clockOffset = answer.now - Date.now();
    drawSummary();
    const value = answer.sandboxes.length ? rateOf(samples, answer.sandboxes[0], answer.now) : 0;
    history = [...history, { value, title: `${clock(answer.now)}: ${bytes(value)}/s`, now: answer.now }].slice(-bars);
    const covered = history.length < bars ? bars * rowEvery : answer.now - history[0].now;
    render(byID("traffic"), chart(history, (peak) => `Up to ${bytes(peak)}/s`, ago(covered)));
  });
  poll("failures", () => ({}), logsEvery, (/** @type {Failures} */ failures) => {
    tallies = failures.tallies.filter((t) => t.sandbox === id);
    drawSummary();
  });

  /**
   * @param {Record<string, string>} query
   * @param {(logs: Logs) => void} show
   */
  const follow = (query, show, pace = () => logsEvery) => poll("logs", () => ({ sandbox: id, limit: String(maxRows), ...query }), pace, (/** @type {Logs} */ logs) => {
    alertMissing(show, logs.reasons);
    show(logs);
  });
  follow({ kind: "request", errors: "true" }, ({ entries }) => render(byID("sandbox-failures"), requestTable(entries, "None that the edges remember.")));
  follow({ kind: "request", limit: "500" }, (logs) => {
    render(byID("requests"), requestTable(logs.entries.slice(0, maxRows), "None that the edges remember."));
    drawRate(logs, Date.now() + clockOffset);
  });

  /** @type {{failed: LogEntry[], all: LogEntry[]}} */
  const outbound = { failed: [], all: [] };
  /** @param {"failed" | "all"} which */
  const showEgress = (which) => (/** @type {Logs} */ logs) => {
    outbound[which] = logs.entries;
    const rows = [...outbound.failed, ...outbound.all.filter((e) => e.verdict === "allowed" && !hasFailed(e))].map(egressRow);
    render(byID("egress"), table(["Time", "To", ">Port", "Protocol", "Verdict", "Why", ">Sent", ">Received", ">Took"], rows,
      "None. They are logged on workers that run the egress service."));
  };
  // Of a sandbox that is on no worker, all the workers must be asked, so that is not repeated.
  const pace = () => (page && !isPlaced() ? Infinity : logsEvery);
  const refreshEgress = [follow({ kind: "egress", errors: "true" }, showEgress("failed"), pace), follow({ kind: "egress" }, showEgress("all"), pace)];
}
