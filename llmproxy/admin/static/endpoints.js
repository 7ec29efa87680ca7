// An endpoint's row in its pool's table, and the details that open under it.

import { bar, facts, h, headings, pill } from "./dom.js";
import { endpointId } from "./drain.js";
import { NONE, count, duration, percent, plural } from "./format.js";

const PLACE = ["region", "zone", "rack", "hostname"];
const COLUMNS = ["Endpoint", "Health", "First token", "Load", "KV use", "Cache hits", "Action"];
const CACHE_SOURCES = { events: "KV events", estimate: "an estimate" };
const HIGH_KV_USE = 0.8;

export const endpointTable = (rows) =>
  h("table.endpoints", { "data-key": "endpoints" }, headings(...COLUMNS), h("tbody", null, rows));

// This button takes the operator from anywhere on the page to the endpoint's row.
export const revealButton = ({ pool, name }) =>
  h("button.link", { "data-pool": pool, "data-reveal": name }, name);

export function searchText(endpoint) {
  const labels = endpoint.conditions.map(({ label }) => label);
  return [endpoint.pool, endpoint.name, endpoint.url, subtitle(endpoint), ...labels].join(" ").toLowerCase();
}

export function endpointRows(endpoint, { mostLoad, isOpen, isBusy }) {
  const { name, load, waiting, cache_hit_rate: hitRate } = endpoint;
  const reason = endpoint.drained ? endpoint.health_reason : endpoint.reason;
  const row = h("tr.endpoint", { "data-key": name },
    h("td", null,
      h("button.link.name", { "data-details": endpointId(endpoint), "aria-expanded": isOpen }, name),
      h("div.note", null, subtitle(endpoint))),
    h("td", null,
      h("div.pills", null, endpoint.conditions.map(({ label, tone }) => pill(label, tone))),
      reason && reason !== "misconfigured" && h("div.note", null, reason),
      endpoint.drain_pending > 0 &&
        h("div.note", null, `pending in ${count(endpoint.drain_pending)} of the processes`)),
    figure("First token",
      h("b", { "data-tone": endpoint.is_slow ? "warn" : null }, duration(endpoint.first_token_p50))),
    figure("Load",
      meter(load / mostLoad, count(load), "accent"),
      waiting > 0 && h("div.note", null, `${count(waiting)} waiting`)),
    figure("KV use", kvMeter(endpoint.kv_use)),
    figure("Cache hits", meter(hitRate, percent(hitRate), "good")),
    h("td.action", null, actionButton(endpoint, isBusy)));
  return isOpen ? [row, details(endpoint)] : [row];
}

// A phone has no room for the table's headings, so each figure carries its own.
const figure = (label, ...content) => h("td", { "data-label": label }, ...content);

function subtitle({ role, ranks, attributes, url }) {
  const others = Object.entries(attributes).filter(([name]) => !PLACE.includes(name));
  const parts = [
    role,
    ranks.length > 0 && plural(ranks.length, "rank"),
    ...PLACE.map((level) => attributes[level]),
    ...others.map((pair) => pair.join("=")),
  ];
  return parts.filter(Boolean).join(" · ") || url;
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
        ["In flight", count(endpoint.in_flight)],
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
