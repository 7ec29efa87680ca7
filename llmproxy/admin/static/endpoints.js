// An endpoint's row in its pool's table, and the details that open under it.

import { bar, facts, h, headings, pill } from "./dom.js";
import { endpointId } from "./drain.js";
import { NONE, count, duration, percent, plural, span } from "./format.js";

const PLACE = ["region", "zone", "rack", "hostname"];
const COLUMNS = ["Endpoint", "Health", "Speed", "Load", "Oldest", "KV use", "Cache hits", "Action"];
const CACHE_SOURCES = { events: "KV events", estimate: "an estimate" };
const MEASURES = { first_token: "first token", reply: "reply", "100_tokens": "100 tokens" };
const STATE_TONES = { ready: "good", ejected: "bad", draining: "warn", asleep: "accent" };
const TONES_WORST_FIRST = ["bad", "warn", "info", "accent", "good"];
const HIGH_KV_USE = 0.8;

export const isServing = (endpoint) => endpoint.state === "ready" && !endpoint.misconfigured;

export const worstFirst = (a, b) => TONES_WORST_FIRST.indexOf(a.tone) - TONES_WORST_FIRST.indexOf(b.tone);

// Adds the endpoint's pills, and the worst of their tones.
export function withConditions(endpoint) {
  const troubles = troubleLabels(endpoint);
  const states = stateLabels(endpoint).filter(({ label }) => label !== "ready" || !troubles.length);
  const conditions = [...states, ...troubles];
  return { ...endpoint, conditions, tone: conditions.toSorted(worstFirst)[0].tone };
}

const isDown = ({ health }) => health === "ejected" || health === "starting";

// A drain hides the endpoint's health from `state`, so the two are shown side by side.
function stateLabels(endpoint) {
  const { state } = endpoint;
  if (state === "draining") {
    const drain = { label: endpoint.drained && !endpoint.in_flight ? "drained" : "draining", tone: "info" };
    return isDown(endpoint) ? [drain, { label: "down", tone: "bad" }] : [drain];
  }
  if (state === "ready" && endpoint.misconfigured) return [{ label: "misconfigured", tone: "bad" }];
  if (state === "ready" && endpoint.saturated) return [{ label: "saturated", tone: "warn" }];
  return [{ label: state, tone: STATE_TONES[state] ?? "warn" }];
}

function troubleLabels(endpoint) {
  const hasAdvice = endpoint.problems.length > 0 && !isDown(endpoint) && !endpoint.misconfigured;
  return [endpoint.is_silent && "silent", endpoint.speed?.is_slow && "slow", hasAdvice && "problem"]
    .filter(Boolean)
    .map((label) => ({ label, tone: "warn" }));
}

export const endpointTable = (rows) =>
  h("table.endpoints", { "data-key": "endpoints" }, headings(...COLUMNS), h("tbody", null, rows));

// This button takes the operator from anywhere on the page to the endpoint's row.
export const revealButton = ({ pool, name }) =>
  h("button.link", { "data-pool": pool, "data-reveal": name }, name);

export function searchText(endpoint) {
  const labels = endpoint.conditions.map(({ label }) => label);
  const { pool, name, url, state } = endpoint;
  return [pool, name, url, state, subtitle(endpoint), ...labels].join(" ").toLowerCase();
}

// A row keeps its height whatever becomes of its endpoint, so that the rows below it stay in place.
export function endpointRows(endpoint, { mostLoad, isOpen, isBusy }) {
  const { name, load, waiting, speed, cache_hit_rate: hitRate, oldest_request_s: oldest } = endpoint;
  const reason = reasonOf(endpoint);
  const row = h("tr.endpoint", { "data-key": name },
    h("td", null,
      h("button.link.name", { "data-details": endpointId(endpoint), "aria-expanded": isOpen }, name),
      h("div.note.one-line", { title: subtitle(endpoint) }, subtitle(endpoint))),
    h("td", null,
      h("div.cell", null,
        h("div.pills", null, endpoint.conditions.map(({ label, tone }) => pill(label, tone))),
        reason && h("div.note.one-line", { title: reason }, reason))),
    figure("Speed",
      h("b", { "data-tone": speed?.is_slow ? "warn" : null }, duration(speed?.seconds)),
      speed && h("div.note", null, MEASURES[speed.measure])),
    figure("Load",
      meter(load / mostLoad, count(load), "accent"),
      waiting > 0 && h("div.note", null, `${count(waiting)} waiting`)),
    figure("Oldest",
      h("b", { "data-tone": endpoint.is_silent ? "warn" : null, title: "The age of its oldest request" },
        oldest == null ? NONE : span(oldest))),
    figure("KV use", kvMeter(endpoint.kv_use)),
    figure("Cache hits", meter(hitRate, percent(hitRate), "good")),
    h("td.action", null, actionButton(endpoint, isBusy)));
  return isOpen ? [row, details(endpoint)] : [row];
}

function reasonOf({ drain_pending: pending, drained, health_reason: ofHealth, reason }) {
  if (pending > 0) return `pending in ${count(pending)} of the processes`;
  return drained ? ofHealth : reason !== "misconfigured" && reason;
}

// A phone has no room for the table's headings, so each figure carries its own.
const figure = (label, ...content) => h("td", { "data-label": label }, h("div.cell", null, ...content));

function subtitle({ role, ranks, attributes, url }) {
  const others = Object.entries(attributes).filter(([name]) => !PLACE.includes(name));
  const parts = [
    role,
    ranks.length > 0 && plural(ranks.length, "rank"),
    ...PLACE.map((level) => attributes[level]),
    ...others.map((pair) => pair.join("=")),
  ];
  return parts.filter(Boolean).join(" · ") || url.replace("http://", "");
}

function actionButton({ pool, name, drained }, isBusy) {
  const action = drained ? "restore" : "drain";
  // A button that is really disabled would lose the keyboard's focus.
  const attributes = { "aria-label": `${action} ${name}`, "aria-disabled": isBusy };
  return h("button", { ...attributes, "data-action": action, "data-pool": pool, "data-endpoint": name },
    drained ? "Restore" : "Drain");
}

function details(endpoint) {
  return h("tr.details", { "data-key": `details of ${endpointId(endpoint)}` },
    h("td", { colspan: COLUMNS.length },
      facts([
        ["URL", endpoint.url],
        ["Role and place", !endpoint.url.endsWith(subtitle(endpoint)) && subtitle(endpoint)],
        ["Reason", reasonOf(endpoint)],
        ["In flight", count(endpoint.in_flight)],
        ["Usual speed of its model", endpoint.speed?.usual_s && duration(endpoint.speed.usual_s)],
        ["From other replicas", endpoint.peer_in_flight > 0 && count(endpoint.peer_in_flight)],
        ["Running in the engine", count(endpoint.running)],
        ["Requests ended", count(endpoint.requests)],
        ["Cache known from", CACHE_SOURCES[endpoint.cache_source]],
      ]),
      endpoint.problems.map((problem) => h("p.problem", null, problem)),
      endpoint.ranks.length > 0 && rankTable(endpoint.ranks)));
}

function rankTable(ranks) {
  const rows = ranks.map((rank) =>
    h("tr", null,
      [rank.rank, rank.load, rank.running, rank.waiting].map((amount) => h("td", null, count(amount))),
      h("td", null, kvMeter(rank.kv_use)),
      h("td", null, CACHE_SOURCES[rank.cache_source])));
  return h("div.scroll.inner", { tabindex: 0 },
    h("table.ranks", null,
      headings("Rank", "Load", "Running", "Waiting", "KV use", "Cache known from"),
      h("tbody", null, rows)));
}

const kvMeter = (use) => meter(use, percent(use), use > HIGH_KV_USE ? "warn" : "info");

function meter(share, text, tone) {
  if (share == null) return h("span.muted", { title: "The engine does not report this" }, NONE);
  return h("span.meter", null, bar(share, tone), h("span", null, text));
}
