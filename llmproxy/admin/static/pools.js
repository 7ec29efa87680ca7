import { bar, empty, h, headings, pill } from "./dom.js";
import { NONE, count, percent } from "./format.js";

const TONES = { ready: "good", awake: "good", ejected: "bad", unready: "bad", draining: "warn", asleep: "accent" };
const PLACE = ["region", "zone", "rack", "hostname"];
const MODELS_SHOWN = 3;
// The load that fills a bar, unless an endpoint has more.
const FULL_BAR = 10;

export const pools = (state) =>
  state.pools.map((pool) => card(pool, state.endpoints.filter((endpoint) => endpoint.pool === pool.name)));

function card(pool, endpoints) {
  const most = Math.max(FULL_BAR, ...endpoints.map((endpoint) => endpoint.load));
  const more = pool.model_count - MODELS_SHOWN;
  return h("section.card.pool", { "data-key": pool.name },
    h("div.heading", null,
      h("h2", null, pool.name),
      pool.phase && pill(pool.phase, TONES[pool.phase] ?? "info"),
      pool.models.slice(0, MODELS_SHOWN).map((model) => h("code.chip", { title: model }, model)),
      more > 0 && h("span.muted", null, `+${more}`),
      h("span.counts", null,
        counter(`${pool.ready}/${endpoints.length}`, "ready", !pool.ready && !pool.phase && "bad"),
        counter(count(pool.in_flight), "in flight"),
        counter(count(pool.queued), "queued", pool.queued > 0 && "warn"),
        Object.entries(pool.held).map(([reason, held]) => held > 0 && counter(count(held), `held for ${reason}`, "warn")))),
    endpoints.length
      ? h("div.scroll", null, h("table", null,
          headings("Endpoint", "Health", "Load", "KV use", "Cache hits", ""),
          h("tbody", null, endpoints.map((endpoint) => row(endpoint, most)))))
      : noEndpoints(pool));
}

function noEndpoints({ phase }) {
  if (phase === "asleep") return empty("Asleep", "The next request wakes this pool.");
  if (phase === "queued") return empty("Waiting to wake", "Another pool of its group has to stop first.");
  if (phase === "stopping") return empty("Stopping", "It will sleep until the next request.");
  if (phase === "waking") return empty("Waking", "Requests wait until an endpoint is ready.");
  if (phase === "unready") return empty("Not ready", "It failed to start, or crashed. The next request tries again.");
  return empty("No endpoints", "Discovery has found none. They appear here as soon as it does.");
}

const counter = (value, label, tone) => h("span", null, h("b", { "data-tone": tone || null }, value), ` ${label}`);

function row(endpoint, most) {
  const { name, pool, state, reason, load, waiting, kv_use, cache_hit_rate } = endpoint;
  const saturated = state === "ready" && endpoint.saturated;
  const action = endpoint.drained ? "restore" : "drain";
  return h("tr", { "data-key": name },
    h("td", null,
      h("div.name", { title: endpoint.url }, name),
      h("div.note", { title: topology(endpoint) }, topology(endpoint))),
    h("td", null,
      saturated ? pill("saturated", "warn") : pill(state, TONES[state] ?? "info"),
      reason && h("div.note", { title: reason }, reason)),
    h("td", { title: `${endpoint.in_flight} from this proxy` },
      meter(load / most, count(load), "accent"),
      waiting > 0 && h("div.note", null, `${count(waiting)} waiting`)),
    h("td", null, meter(kv_use, percent(kv_use), kv_use > 0.8 ? "warn" : "info")),
    h("td", null, meter(cache_hit_rate, percent(cache_hit_rate), "good")),
    h("td.action", null,
      h("button", { "data-action": action, "data-pool": pool, "data-endpoint": name, "aria-label": `${action} ${name}` },
        endpoint.drained ? "Restore" : "Drain")));
}

function topology({ attributes, url }) {
  const others = Object.entries(attributes).filter(([name]) => !PLACE.includes(name));
  const parts = [...PLACE.map((level) => attributes[level]), ...others.map((pair) => pair.join("="))];
  return parts.filter(Boolean).join(" · ") || url;
}

const meter = (share, text, tone) =>
  share == null
    ? h("span.muted", { title: "The engine does not report this" }, NONE)
    : h("span.meter", null, bar(share, tone), h("span", null, text));
