// @ts-check
// The page's side of its talk with the node: the sign-in, polling, and saying when the node has gone quiet.

import { byID, el, render } from "./dom.js";
import { clock } from "./format.js";

const maxRest = 6000; // ms
const restFactor = 10; // a slow answer is followed by a longer rest, up to maxRest, to spare the node
const maxQuiet = 8000; // without an answer to any poll; longer than the node waits for another
const maxWait = 30_000;

/** @type {Map<unknown, string[]>} by who raised them */
const alerts = new Map();

/**
 * @param {unknown} source
 * @param {string[]} texts
 */
export function setAlerts(source, texts) {
  alerts.set(source, texts);
  render(byID("alerts"), ...[...new Set([...alerts.values()].flat())].map((text) => el("p", { class: "alert", "data-key": text }, text)));
}

/**
 * Names the nodes whose entries are missing.
 * @param {unknown} source
 * @param {Record<string, string>} reasons
 */
export function alertMissing(source, reasons = {}) {
  const byReason = Map.groupBy(Object.keys(reasons), (node) => reasons[node]);
  setAlerts(source, [...byReason].map(([reason, nodes]) => {
    const others = nodes.length > 1 ? ` The same holds for ${nodes.slice(1, 6).join(", ")}${nodes.length > 6 ? ` and ${nodes.length - 6} more` : ""}.` : "";
    return `Entries of ${nodes[0]} are missing: ${reason}.${others}`;
  }));
}

/**
 * The token is kept for this tab alone, and for this origin, which unlike a cookie's includes the port.
 * @param {string} token
 */
export function signIn(token) {
  sessionStorage.setItem("token", token);
  document.dispatchEvent(new Event("signin"));
}

/** Moves a token out of the address bar, where it could be copied or bookmarked by mistake. */
export function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  history.replaceState(history.state, "", location.pathname + location.search);
  signIn(token);
}

/**
 * @param {string | null} token
 * @param {number} status
 */
function askToSignIn(token, status) {
  byID("sign-in").hidden = false;
  const unknown = token?.startsWith("smd_") ? "That sign-in has expired, or is another node's." : "That key is wrong or revoked.";
  const textContent = status === 403 ? "The dashboard shows every project, so it takes only a key that has no project and no scopes." : unknown;
  Object.assign(byID("refusal"), { textContent, hidden: !token });
}

let lastAnswer = Date.now();
/** @type {ReturnType<typeof setTimeout> | undefined} runs from the first question that no answer has followed */
let watchdog;

/** @param {boolean} stale */
function markStale(stale) {
  clearTimeout(watchdog);
  watchdog = undefined;
  if (!stale) lastAnswer = Date.now();
  document.body.classList.toggle("stale", stale);
  setAlerts(markStale, stale ? [`The node does not answer, so this page is out of date. It shows how things were at ${clock(lastAnswer)}.`] : []);
}

/**
 * Shows a route's answer again and again while the page is visible, and returns a function that does so now.
 * @template Answer
 * @param {string} route
 * @param {() => Record<string, string>} params
 * @param {number | (() => number)} pace ms; with Infinity it asks only until it has an answer
 * @param {(answer: Answer) => void} show
 */
export function poll(route, params, pace, show) {
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  let timer;
  /** @type {AbortController | undefined} */
  let request;
  async function refresh() {
    clearTimeout(timer);
    request?.abort();
    const superseded = (request = new AbortController()).signal;
    const began = performance.now();
    const token = sessionStorage.getItem("token");
    // A node that is stopped, or cut off, refuses nothing: the request just hangs.
    watchdog ??= setTimeout(markStale, maxQuiet, true);
    const reply = await fetch(`dashboard/${route}?${new URLSearchParams(params())}`, {
      signal: AbortSignal.any([superseded, AbortSignal.timeout(maxWait)]),
      headers: token ? { Authorization: `Bearer ${encodeURIComponent(token)}` } : {},
    }).then(async (response) => ({ status: response.status, body: await response.json() })).catch(() => null);
    if (superseded.aborted) return;
    markStale(!reply);
    const every = typeof pace === "number" ? pace : pace();
    let rest = Math.min(every, maxRest);
    if (reply?.status === 401 || reply?.status === 403) return askToSignIn(token, reply.status);
    if (reply?.status === 200) {
      byID("sign-in").hidden = true;
      setAlerts(refresh, []);
      show(reply.body);
      rest = Math.max(every, Math.min(restFactor * (performance.now() - began), maxRest));
    } else if (reply) {
      setAlerts(refresh, [`Part of this page is out of date: ${reply.body.error?.message}`]);
    }
    if (!document.hidden && rest < Infinity) timer = setTimeout(refresh, rest);
  }
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  document.addEventListener("signin", refresh);
  refresh();
  return refresh;
}
