// @ts-check
// The views of one request, and of all that failed.
/** @import { LogEntry, Logs } from "./types.js" */

import { byID, el, linkTo, render } from "./dom.js";
import { bytes, clock, took } from "./format.js";
import { alertMissing, poll } from "./node.js";
import { asked, facts, outcome, requestTable, state } from "./parts.js";

const every = 4000; // ms

/**
 * The way from the edge to the app, as far as the request got.
 * @param {LogEntry} e
 */
function hops(e) {
  const names = { edge: e.node, backhaul: e.worker && `to ${e.worker}`, forwarder: e.worker, app: e.port && `port ${e.port}` };
  const answeredByEdge = !e.worker && !e.hop; // as a redirect is
  const last = answeredByEdge ? 0 : Object.keys(names).indexOf(e.hop ?? "app");
  const failed = e.error || (e.status ?? 0) >= 500;
  return el("ol", "hops", ...Object.entries(names).map(([hop, name], i) => {
    const tone = i > last ? "" : i === last && failed ? "bad" : "good";
    return el("li", `card ${tone}`, state(tone, hop), el("span", "dim", i > last ? "–" : name || "–"));
  }));
}

/** @param {LogEntry} e */
function describe(e) {
  const name = e.sandbox ?? e.app;
  const outbound = e.kind === "egress"; // a sandbox's own request, to which an edge has added a secret
  return el("section", { "data-key": `${e.node} ${e.time}` },
    el("h2", "title", `Request ${e.request_id}`, outcome(e)),
    outbound ? "" : hops(e),
    e.message ? el("p", "alert", `At the ${e.hop} hop: ${e.message}`) : "",
    el("div", "pair",
      facts({
        Asked: el("bdi", "", asked(e)),
        To: e.host,
        Edge: outbound ? e.node : "",
        Protocol: e.protocol,
        Sandbox: name && linkTo("sandbox", name),
        App: e.app,
        Project: e.project,
        Visitor: e.client,
        User: e.user,
        Link: e.link,
        Trace: e.trace_id && linkTo("request", e.trace_id),
      }),
      facts({
        Ended: clock(e.time),
        "Held for a wake": e.wake_ms ? took(e.wake_ms) : "",
        "First byte": e.first_byte_ms ? took(e.first_byte_ms) : "",
        "In all": took(e.duration_ms),
        Retries: String(e.retries ?? 0),
        Bytes: `${bytes(e.bytes_in ?? 0)} in, ${bytes(e.bytes_out ?? 0)} out`,
      })));
}

/** @param {string} id of a request or a trace */
export function startRequest(id) {
  poll("logs", () => ({ request_id: id }), Infinity, (/** @type {Logs} */ { entries, reasons }) => {
    alertMissing(startRequest, reasons);
    const none = el("section", "", el("h2", "title", `Request ${id}`),
      el("p", "card none", "No edge that answered remembers this request. It is still open, is too old, or came before the edge's last restart."));
    render(byID("request"), ...(entries.length ? entries.toReversed().map(describe) : [none]));
  });
}

/** @param {string} sandbox empty for all */
export function startFailures(sandbox) {
  poll("logs", () => ({ sandbox, kind: "request", errors: "true", limit: "200" }), every, (/** @type {Logs} */ { entries, reasons }) => {
    alertMissing(startFailures, reasons);
    render(byID("failed"), requestTable(entries, "None that the edges remember.", true));
  });
}
