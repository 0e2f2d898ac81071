// @ts-check
// Starts the view that the address names. Views are ordinary pages, so links, Reload and Back need no code.
/** @import { Overview } from "./types.js" */

import { byID, el, render } from "./dom.js";
import { poll, setAlerts, signIn, takeToken } from "./node.js";
import { showRegions, startOverview } from "./overview.js";
import { state } from "./parts.js";
import { startFailures, startRequest } from "./requests.js";
import { startSandbox } from "./sandbox.js";

const overviewEvery = 5000; // ms; each one pings the members

/**
 * @param {string} form
 * @param {string} field
 * @param {(text: string) => void} take
 */
function onSubmit(form, field, take) {
  byID(form).addEventListener("submit", (event) => {
    event.preventDefault();
    const input = /** @type {HTMLInputElement} */ (byID(field));
    take(input.value.trim());
    input.value = "";
  });
}

takeToken();
addEventListener("hashchange", takeToken);
onSubmit("sign-in", "key", signIn);
onSubmit("lookup", "request-id", (request) => location.assign(`?${new URLSearchParams({ request })}`));

const params = new URLSearchParams(location.search);
const views = { sandbox: startSandbox, request: startRequest, failures: startFailures };
const [view, start] = Object.entries(views).find(([name]) => params.get(name) || (name === "failures" && params.has(name))) ?? ["overview", startOverview];
const subject = params.get(view) ?? "";
byID(view).hidden = false;
start(subject);

poll("overview", () => ({}), overviewEvery, (/** @type {Overview} */ overview) => {
  const { status } = overview;
  document.title = [subject, status.name, "sandmesh"].filter(Boolean).join(" · ");
  render(byID("self"), `${status.name} in ${status.region} · ${status.version}`);
  render(byID("services"), ...status.services.map((s) => state(s.ready ? "good" : "bad", s.name, s.path ? el("span", "dim", ` ${s.path}`) : "")));
  setAlerts("status", [...status.services.filter((s) => !s.ready).map((s) => `${s.name} is not ready: ${s.detail}`), ...(status.warnings ?? [])]);
  if (view === "overview") showRegions(overview);
});
