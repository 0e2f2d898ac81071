// @ts-check
// The first view: regions, failures and the list of sandboxes.
/** @import { Failures, Member, Overview, Sandbox, SandboxPage, Tally } from "./types.js" */
/** @import { Sample } from "./parts.js" */

import { byID, el, linkTo, render, table } from "./dom.js";
import { ago, bytes, count } from "./format.js";
import { alertMissing, poll } from "./node.js";
import { access, isFault, labels, outcome, portLink, rateOf, state, stateOf } from "./parts.js";

const sandboxesEvery = 2000; // ms
const failuresEvery = 4000;
const typingPause = 150;
const maxTallies = 5;

/** @param {Member} node */
function health(node) {
  if (node.status !== "up") return ["bad", "down"];
  if (node.draining) return ["warn", "draining"];
  if (node.roles.includes("edge") && !node.serving) return ["warn", "not serving"];
  return ["good", "up"];
}

/** @param {Member} node */
function nodeRow(node) {
  const [tone, word] = health(node);
  const up = node.status === "up";
  return el("tr", { "data-key": node.name },
    el("td", "name", node.name),
    el("td", "dim", node.roles.join(", ")),
    el("td", "", state(tone, word)),
    el("td", "number", node.self ? "this node" : up && node.rtt_ms ? `${node.rtt_ms.toFixed(1)} ms` : "–"),
    el("td", `number ${up && node.lag ? "" : "dim"}`, !up || node.lag_age_ms === undefined ? "lag –" : `lag ${count(node.lag)}`));
}

/** @param {[string, Member[]]} region */
function regionCard([name, nodes]) {
  /** @param {Member} node */
  const unwell = (node) => Number(health(node)[0] !== "good");
  const up = nodes.filter((node) => node.status === "up").length;
  const rows = nodes.toSorted((a, b) => unwell(b) - unwell(a)).map(nodeRow);
  return el("div", { class: "card", "data-key": name },
    el("h3", "", name, el("span", "dim live", `${up} of ${nodes.length} up`)), el("div", "scroll", el("table", "", ...rows)));
}

let total = 0;

/** @param {Overview} overview */
export function showRegions({ status, nodes, sandboxes }) {
  total = sandboxes;
  render(byID("node-count"), el("span", "live", `${count(status.live_members)} of ${count(status.members)} nodes up`));
  render(byID("regions"), ...[...Map.groupBy(nodes ?? [], (node) => node.region)].sort(([a], [b]) => a.localeCompare(b)).map(regionCard));
  drawSandboxes();
}

/** @type {Map<string, Tally[]>} */
let talliesOf = new Map();

/** @param {Failures} failures */
function showFailures({ tallies, reasons }) {
  talliesOf = Map.groupBy(tallies, (t) => t.sandbox);
  alertMissing(showFailures, reasons);
  /** @param {Tally} t */
  const urgent = (t) => Number(isFault(t) && !t.recovered);
  // The order must not follow the latest failure, or rows would trade places at each refresh.
  const worst = tallies.toSorted((a, b) => urgent(b) - urgent(a) || b.count - a.count || a.sandbox.localeCompare(b.sandbox)).slice(0, maxTallies);
  const rows = worst.map((t) => el("tr", { "data-key": [t.sandbox, t.port, t.status, t.error, t.hop].join() },
    el("td", "name", t.sandbox ? linkTo("sandbox", t.sandbox) : el("span", "dim", "none"), t.port ? el("span", "dim", ` port ${t.port}`) : ""),
    el("td", "", outcome(t), t.recovered && isFault(t) ? el("span", "dim", " and served since") : ""),
    el("td", "", t.hop || "app"),
    el("td", "wrap", t.edges.join(", ")),
    el("td", "number", count(t.count)),
    el("td", "number dim", ago(t.ago_ms))));
  render(byID("tallies"), table(["Sandbox", "Outcome", "Hop", "Edges", ">Requests", ">Latest"], rows, Object.keys(reasons).length ? "None on the edges that answer." : "None."),
    tallies.length > maxTallies ? el("p", "dim more", `And ${count(tallies.length - maxTallies)} more.`) : "");
  drawSandboxes();
}

/**
 * @param {Sandbox} sandbox
 * @param {number} now
 */
function sandboxRow(sandbox, now) {
  const tallies = talliesOf.get(sandbox.id) ?? [];
  const rate = traffic.get(sandbox.id)?.rate;
  const ports = sandbox.ports.map((p) =>
    el("span", "port", portLink(p, p.port ? String(p.port) : "others"), ["tcp", "ssh"].includes(p.protocol) ? ` ${p.protocol} ` : " ", access(p)));
  return el("tr", { "data-key": sandbox.id },
    el("td", "name", linkTo("sandbox", sandbox.id)),
    el("td", "", linkTo("sandbox", sandbox.id, stateOf(sandbox, tallies))),
    el("td", "name plain", sandbox.worker || "–"),
    el("td", "ports", ...(ports.length ? ports : ["–"])),
    el("td", "number", bytes(sandbox.bytes_in)),
    el("td", "number", bytes(sandbox.bytes_out)),
    el("td", "number", rate ? el("span", "live busy", `${bytes(rate)}/s`) : el("span", "dim", "–")),
    el("td", "number dim", sandbox.last_active ? ago(now - sandbox.last_active) : "never"),
    el("td", "labels", ...labels(sandbox)));
}

// The search and the page are in the address, so that Reload and Back keep them. The history's
// state has where the earlier pages begin, which a copied address does without.
function place() {
  const params = new URLSearchParams(location.search);
  return { q: params.get("q") ?? "", after: params.get("after") ?? "" };
}

/** @returns {string[]} */
const earlier = () => history.state?.earlier ?? [];

/** @type {SandboxPage | undefined} */
let page;
/** @type {Map<string, {samples: Sample[], rate: number}>} of the sandboxes in view */
let traffic = new Map();
let refreshSandboxes = () => {};
let turning = false; // the page in view is not yet the address's

/**
 * @param {{q: string, after: string}} to
 * @param {{earlier?: string[], typed?: boolean}} state
 * @param {boolean} replace
 */
function go(to, state, replace = false) {
  const query = new URLSearchParams(Object.entries(to).filter(([, value]) => value));
  history[replace ? "replaceState" : "pushState"](state, "", query.size ? `?${query}` : location.pathname);
  turning = true;
  refreshSandboxes();
}

/** @param {boolean} replace */
const goBackAPage = (replace) => go({ q: place().q, after: earlier().at(-1) ?? "" }, { earlier: earlier().slice(0, -1) }, replace);

/** @param {SandboxPage} answer */
function showSandboxes(answer) {
  if (!answer.sandboxes.length && place().after) return goBackAPage(true); // its last rows were deleted
  page = answer;
  turning = false;
  traffic = new Map(answer.sandboxes.map((sandbox) => {
    const samples = traffic.get(sandbox.id)?.samples ?? [];
    return [sandbox.id, { samples, rate: rateOf(samples, sandbox, answer.now) }];
  }));
  drawSandboxes();
}

function drawSandboxes() {
  if (!page || turning) return;
  const { sandboxes, matches, next, now } = page;
  const { q, after } = place();
  render(byID("sandbox-count"), q ? `${count(matches)} of ${count(Math.max(total, matches))} match` : count(matches));
  render(byID("sandboxes"), table(["ID", "State", "Worker", "Ports", ">In", ">Out", ">Traffic", ">Active", "Labels"],
    sandboxes.map((sandbox) => sandboxRow(sandbox, now)), q ? "No sandbox matches." : "None yet. Add one with sandmesh publish."));
  byID("next").toggleAttribute("disabled", !next);
  byID("previous").toggleAttribute("disabled", !after);
}

export function startOverview() {
  const search = /** @type {HTMLInputElement} */ (byID("search"));
  search.value = place().q;
  refreshSandboxes = poll("sandboxes", place, sandboxesEvery, showSandboxes);
  poll("failures", () => ({}), failuresEvery, showFailures);

  /** @type {ReturnType<typeof setTimeout> | undefined} */
  let typing;
  search.addEventListener("input", () => {
    clearTimeout(typing);
    // A pasted URL's query may hold a token, which has no place in the address. One search is one step of the history.
    const q = search.value.replace(/(^|\s)(https?:\/\/[^\s/?#]+)\S*/g, "$1$2").trim();
    typing = setTimeout(() => go({ q, after: "" }, { typed: true }, history.state?.typed), typingPause);
  });
  addEventListener("popstate", () => {
    search.value = place().q;
    turning = true;
    refreshSandboxes();
  });
  byID("next").addEventListener("click", () => turning || go({ q: place().q, after: page?.next ?? "" }, { earlier: [...earlier(), place().after] }));
  byID("previous").addEventListener("click", () => turning || goBackAPage(false));
}
