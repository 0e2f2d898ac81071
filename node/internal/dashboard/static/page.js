// Everything that comes from the node reaches the page through el(), as text.

const overviewEvery = 5000; // ms; each one pings the members
const sandboxesEvery = 2000;
const trafficWindow = 6000; // totals from other nodes arrive in steps of up to 3 s
const typingPause = 150;
const restFactor = 10; // a slow answer is followed by a longer rest, up to trafficWindow, to spare the node

const byID = (id) => document.getElementById(id);
const count = (n) => n.toLocaleString("en");

function el(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function bytes(n) {
  let unit = 0;
  for (; n >= 1024; unit++) n /= 1024;
  return unit ? `${n.toFixed(1)} ${" KMGTPE"[unit]}iB` : `${Math.round(n)} B`;
}

function ago(ms) {
  const seconds = Math.max(0, ms / 1000);
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit} ago`;
}

// Alerts, by who raised them.
const alerts = new Map();

function setAlerts(source, texts) {
  alerts.set(source, texts);
  byID("alerts").replaceChildren(...[...new Set([...alerts.values()].flat())].map((text) => el("p", "alert", text)));
}

// The token is kept for this tab alone, and for this origin, which unlike a cookie's includes the port.
function signIn(token) {
  sessionStorage.setItem("token", token);
  document.dispatchEvent(new Event("signin"));
}

// takeToken moves a token out of the address bar, where it could be copied or bookmarked by mistake.
function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  history.replaceState(null, "", location.pathname + location.search);
  signIn(token);
}

function askToSignIn(refusal) {
  byID("sign-in").hidden = false;
  Object.assign(byID("refusal"), { textContent: refusal, hidden: !sessionStorage.getItem("token") });
}

// poll shows a URL's answer again and again while the page is visible, and returns a function that does so now.
function poll(url, every, show) {
  let timer, request;
  async function refresh() {
    clearTimeout(timer);
    request?.abort();
    const { signal } = (request = new AbortController());
    const began = performance.now();
    try {
      const token = sessionStorage.getItem("token");
      const response = await fetch(url(), { signal, headers: token ? { Authorization: `Bearer ${encodeURIComponent(token)}` } : {} });
      const answer = await response.json();
      if (response.status === 401) return askToSignIn(token?.startsWith("smd_") ? "That sign-in has expired, or is another node's." : "That key is wrong or revoked.");
      if (!response.ok) throw new Error(answer.error.message);
      byID("sign-in").hidden = true;
      show(answer);
      setAlerts(show, []);
    } catch (error) {
      if (signal.aborted) return;
      setAlerts(show, [`The node does not answer, so this page is out of date: ${error.message}`]);
    }
    if (!document.hidden) timer = setTimeout(refresh, Math.max(every, Math.min(restFactor * (performance.now() - began), trafficWindow)));
  }
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  document.addEventListener("signin", refresh);
  refresh();
  return refresh;
}

function health(node) {
  if (node.status !== "up") return ["bad", "down"];
  if (node.draining) return ["warn", "draining"];
  if (node.roles.includes("edge") && !node.serving) return ["warn", "not serving"];
  return ["good", "up"];
}

function nodeRow(node) {
  const [tone, word] = health(node);
  const roundTrip = node.self ? "this node" : node.status === "up" && node.rtt_ms ? `${node.rtt_ms.toFixed(1)} ms` : "–";
  return el("tr", "",
    el("td", "name", node.name),
    el("td", "dim", node.roles.join(", ")),
    el("td", "", el("span", `state ${tone}`, word)),
    el("td", "number", roundTrip),
    el("td", `number ${node.lag ? "" : "dim"}`, node.lag_age_ms === undefined ? "lag –" : `lag ${count(node.lag)}`));
}

function regionCard([name, nodes]) {
  const unwell = (node) => health(node)[0] !== "good";
  const up = nodes.filter((node) => node.status === "up").length;
  const rows = nodes.toSorted((a, b) => unwell(b) - unwell(a)).map(nodeRow);
  return el("div", "card", el("h3", "", name, el("span", "dim", `${up} of ${nodes.length} up`)), el("div", "scroll", el("table", "", ...rows)));
}

function errorCard({ code, count: total, minutes }) {
  const bars = minutes.map((n) => {
    const bar = el("i", n ? "" : "empty");
    bar.style.height = `${(100 * n) / Math.max(...minutes)}%`;
    bar.title = count(n);
    return bar;
  });
  return el("div", "card error", el("code", "", code), el("b", "", count(total)), el("span", "bars", ...bars));
}

function showOverview({ status, nodes, sandboxes, errors }) {
  nodes ??= [];
  document.title = `${status.name} · sandmesh`;
  byID("self").textContent = `${status.name} in ${status.region} · ${status.version}`;
  byID("services").replaceChildren(...status.services.map((s) =>
    el("span", `state ${s.ready ? "good" : "bad"}`, s.name, s.path ? el("span", "dim", ` ${s.path}`) : "")));
  setAlerts("status", [...status.services.filter((s) => !s.ready).map((s) => `${s.name} is not ready: ${s.detail}`), ...(status.warnings ?? [])]);

  byID("node-count").textContent = `${count(status.live_members)} of ${count(status.members)} nodes up`;
  byID("sandbox-count").textContent = count(sandboxes);
  const scrolled = [...document.querySelectorAll(".scroll")].map((box) => box.scrollTop);
  byID("regions").replaceChildren(...[...Map.groupBy(nodes, (node) => node.region)].sort(([a], [b]) => a.localeCompare(b)).map(regionCard));
  document.querySelectorAll(".scroll").forEach((box, i) => (box.scrollTop = scrolled[i] ?? 0));

  const none = errors ? "None." : "This node has no edge. Each edge's own dashboard shows its errors.";
  byID("errors").replaceChildren(...(errors?.length ? errors.map(errorCard) : [el("p", "dim", none)]));
}

let samples = new Map(); // recent totals of the sandboxes in view, by id
let starts = [""]; // where each page up to this one begins
let nextStart = "";

function traffic(sandbox, now, before) {
  const total = sandbox.bytes_in + sandbox.bytes_out;
  const recent = (before.get(sandbox.id) ?? []).filter((s) => now - s.now <= trafficWindow + sandboxesEvery / 2 && s.total <= total);
  samples.set(sandbox.id, [...recent, { now, total }]);
  return recent.length && now > recent[0].now ? ((total - recent[0].total) * 1000) / (now - recent[0].now) : 0;
}

function sandboxRow(sandbox, now, rate) {
  const tone = { running: "good", waking: "warn" }[sandbox.state] ?? "";
  const url = el("td", "", sandbox.urls.length ? "" : "–");
  if (sandbox.urls.length) {
    url.append(Object.assign(el("a", "", sandbox.urls[0].replace("https://", "")), { href: sandbox.urls[0], target: "_blank" }));
    if (sandbox.urls.length > 1) url.append(Object.assign(el("span", "dim", ` +${sandbox.urls.length - 1}`), { title: sandbox.urls.join("\n") }));
  }
  const labels = Object.entries(JSON.parse(sandbox.labels)).map(([key, value]) => {
    const text = `${key}=${typeof value === "string" ? value : JSON.stringify(value)}`;
    return Object.assign(el("bdi", "label", text), { title: text });
  });
  return el("tr", "",
    el("td", "name", sandbox.id),
    el("td", "", el("span", `state ${tone}`, sandbox.state)),
    el("td", "", sandbox.access),
    el("td", "", sandbox.worker || "–"),
    url,
    el("td", "number", bytes(sandbox.bytes_in)),
    el("td", "number", bytes(sandbox.bytes_out)),
    el("td", `number ${rate ? "live" : "dim"}`, rate ? `${bytes(rate)}/s` : "–"),
    el("td", "number dim", sandbox.last_active ? ago(now - sandbox.last_active) : "never"),
    el("td", "labels", ...labels));
}

function showSandboxes({ sandboxes, next, now }) {
  const before = samples;
  samples = new Map();
  const rows = sandboxes.map((sandbox) => sandboxRow(sandbox, now, traffic(sandbox, now, before)));
  const none = byID("search").value ? "No sandbox matches." : "None yet. Add one with sandmesh publish.";
  byID("sandboxes").replaceChildren(...(rows.length ? rows : [el("tr", "", Object.assign(el("td", "dim", none), { colSpan: 10 }))]));
  nextStart = next;
  byID("next").disabled = !next;
  byID("previous").disabled = starts.length === 1;
}

takeToken();
addEventListener("hashchange", takeToken);
byID("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  signIn(byID("key").value.trim());
  byID("key").value = "";
});

byID("search").value = new URLSearchParams(location.search).get("q") ?? "";
poll(() => "dashboard/overview", overviewEvery, showOverview);
const refreshSandboxes = poll(
  () => `dashboard/sandboxes?${new URLSearchParams({ q: byID("search").value, after: starts.at(-1) })}`, sandboxesEvery, showSandboxes);

function turnTo(newStarts) {
  starts = newStarts;
  byID("next").disabled = byID("previous").disabled = true;
  refreshSandboxes();
}

let typing;
byID("search").addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => {
    history.replaceState(null, "", `?${new URLSearchParams({ q: byID("search").value })}`);
    turnTo([""]);
  }, typingPause);
});
byID("next").addEventListener("click", () => turnTo([...starts, nextStart]));
byID("previous").addEventListener("click", () => turnTo(starts.slice(0, -1)));
