// @ts-check
// What more than one view shows.
/** @import { LogEntry, Port, Sandbox, Tally } from "./types.js" */
/** @import { Child } from "./dom.js" */

import { el, linkTo, table } from "./dom.js";
import { bytes, clock, took } from "./format.js";

const failingFor = 5 * 60_000; // ms after its last failure, a sandbox that nobody has asked since is still marked
const maxAsked = 80; // characters, in a table
const trafficWindow = 7000; // totals from other nodes arrive in steps of up to 3 s

/**
 * @param {string} tone
 * @param {...Child} words
 */
export const state = (tone, ...words) => el("span", `state ${tone}`, ...words);

/**
 * Tells a broken sandbox from a visitor who was rightly refused, or who left.
 * @param {{status?: number, error?: string, hop?: string}} outcome
 */
export const isFault = ({ status = 0, error, hop }) => error !== "paused" && (status >= 500 || (!!hop && hop !== "edge"));

/** @param {LogEntry} entry */
export const hasFailed = ({ status = 0, error }) => status >= 499 || (!!error && error !== "client_gone");

/**
 * @param {Sandbox} sandbox
 * @param {Tally[]} tallies its own, the latest first
 */
export function stateOf(sandbox, tallies) {
  const fault = tallies.find((t) => isFault(t) && !t.recovered && t.ago_ms < failingFor);
  if (sandbox.problem) return state("bad", sandbox.problem);
  if (fault && sandbox.state !== "paused") return state("bad", "failing");
  return state({ running: "good", waking: "warn" }[sandbox.state] ?? "", sandbox.state);
}

/**
 * @param {Port} port
 * @param {string} text
 */
export const portLink = (port, text) => (port.url ? el("a", { href: port.url, target: "_blank", title: port.url }, text) : el("span", "", text));

/** @param {Port} port */
export const access = (port) => el("span", `access ${port.access}`, port.access);

/** @param {Sandbox} sandbox */
export const labels = (sandbox) => sandbox.labels.map((text) => el("bdi", { class: "label", title: text }, text));

/** @typedef {{now: number, total: number}} Sample */

/**
 * Adds a sandbox's totals to its recent ones, and returns its bytes a second.
 * @param {Sample[]} samples
 * @param {Sandbox} sandbox
 * @param {number} now
 */
export function rateOf(samples, sandbox, now) {
  const total = sandbox.bytes_in + sandbox.bytes_out;
  while (samples.length && (samples[0].total > total || (samples.length > 1 && now - samples[0].now > trafficWindow))) samples.shift();
  samples.push({ now, total });
  return now > samples[0].now ? ((total - samples[0].total) * 1000) / (now - samples[0].now) : 0;
}

/** @param {{status?: number, error?: string, hop?: string}} outcome */
export function outcome({ status, error, hop }) {
  const text = [status, error].filter(Boolean).join(" ") || "served";
  if (isFault({ status, error, hop })) return state("bad", text);
  return state(error && error !== "client_gone" ? "warn" : (status ?? 0) < 400 ? "good" : "", text);
}

/**
 * A path is the visitor's text. What is invisible in it, or would turn the rest around, is escaped again.
 * @param {LogEntry} entry
 */
export const asked = (entry) => (entry.method ? `${entry.method} ${entry.path ?? ""}`.replace(/[\p{Cc}\p{Cf}]/gu, encodeURIComponent) : (entry.protocol ?? "–"));

/** @param {LogEntry} entry */
export function askedBriefly(entry) {
  const text = asked(entry);
  return el("bdi", { title: text }, text.length > maxAsked ? `${text.slice(0, maxAsked)}…` : text);
}

/**
 * @param {LogEntry[]} entries
 * @param {string} none
 * @param {boolean} ofMany whether they are of several sandboxes
 */
export function requestTable(entries, none, ofMany = false) {
  const rows = entries.map((e) => {
    const name = e.sandbox ?? e.app;
    return el("tr", { "data-key": `${e.node} ${e.time} ${e.request_id}` },
      el("td", "dim", clock(e.time)),
      el("td", "id", linkTo("request", e.request_id ?? "")),
      ofMany ? el("td", "name", name ? linkTo("sandbox", name) : "–") : el("td", "number", String(e.port ?? "–")),
      el("td", "", e.node),
      el("td", "wrap", askedBriefly(e)),
      el("td", { title: e.message ?? "" }, outcome(e), e.hop ? el("span", "dim", ` at ${e.hop}`) : ""),
      el("td", "wrap dim", el("bdi", "", e.user ?? e.link ?? e.client ?? "–")),
      el("td", "number", bytes(e.bytes_out ?? 0)),
      el("td", "number", took(e.duration_ms)));
  });
  return table(["Time", "Request id", ofMany ? "Sandbox" : ">Port", "Edge", "Asked", "Outcome", "Visitor", ">Out", ">Took"], rows, none);
}

/**
 * A list of terms, without those that have nothing to say.
 * @param {Record<string, Child | Child[] | undefined>} terms
 */
export function facts(terms) {
  const given = Object.entries(terms).map(([term, value]) => ({ term, parts: [value ?? []].flat().filter(Boolean) })).filter(({ parts }) => parts.length);
  return el("dl", "card", ...given.map(({ term, parts }) => el("div", { "data-key": term }, el("dt", "", term), el("dd", "", ...parts))));
}
