// The pools' cards, and which of a pool's endpoints are listed in what order.

import { byId, empty, h, onClick, patch, pill } from "./dom.js";
import { endpointId } from "./drain.js";
import { endpointRows, endpointTable, isServing, searchText, withConditions, worstFirst } from "./endpoints.js";
import { count } from "./format.js";

const PHASE_TONES = { awake: "good", unready: "bad", asleep: "accent" };
const MODELS_SHOWN = 3;
const ROWS_SHOWN = 10;
// This load fills a bar, unless an endpoint has more.
const FULL_BAR = 10;

const NONE_FOUND = ["No endpoints", "Discovery has found none. They appear here as soon as it does."];
const WHEN_EMPTY = {
  asleep: ["Asleep", "The next request wakes this pool."],
  queued: ["Waiting to wake", "Another pool of its group has to stop first."],
  stopping: ["Stopping", "It will sleep until the next request."],
  waking: ["Waking", "Requests wait until an endpoint is ready."],
  unready: ["Not ready", "It failed to start, or crashed. The next request tries again."],
};

const NAMES = new Intl.Collator("en", { numeric: true });
const isLagging = ({ is_silent: isSilent, speed }) => Boolean(isSilent || speed?.is_slow);
const lag = ({ speed }) => (speed?.usual_s ? speed.seconds / speed.usual_s : 0);
const ORDERS = {
  trouble: (a, b) => worstFirst(a, b) || isLagging(b) - isLagging(a),
  slowest: (a, b) => b.is_silent - a.is_silent || lag(b) - lag(a),
  busiest: (a, b) => b.load - a.load,
  name: () => 0,
};

export class Pools {
  #element;
  #drainer;
  #filter = byId("endpoint-filter");
  #order = byId("endpoint-order");
  #pools = [];
  #listedInFull = new Set(); // Of pools' names.
  #opened = new Set(); // Of endpoints' ids.
  #places = new Map(); // Each endpoint's place in its list at the last render, by its id.

  constructor(element, drainer) {
    this.#element = element;
    this.#drainer = drainer;
    for (const control of [this.#filter, this.#order]) {
      control.addEventListener("input", () => {
        this.#places.clear();
        this.#render();
      });
    }
    onClick(element, "data-more", ({ more }) => this.#toggle(this.#listedInFull, more));
    onClick(element, "data-details", ({ details }) => this.#toggle(this.#opened, details));
    onClick(element, "data-action", (_, button) => drainer.press(button, () => this.#render()));
  }

  update({ pools, endpoints, verdict }) {
    this.#pools = pools.map((pool) => ({
      ...pool,
      endpoints: endpoints.filter((endpoint) => endpoint.pool === pool.name).map(withConditions),
      is_down: verdict.problems.some(({ kind, pool: name }) => name === pool.name && kind.endsWith("_down")),
    }));
    this.#render();
  }

  // Opens an endpoint's row and goes to it, even if the filter or the list's length had left it out.
  reveal(pool, name) {
    const id = endpointId({ pool, name });
    this.#opened.add(id);
    this.#filter.value = "";
    this.#render();
    const button = this.#element.querySelector(`[data-details="${CSS.escape(id)}"]`);
    button.focus({ preventScroll: true });
    button.scrollIntoView({ block: "center" });
  }

  #toggle(set, member) {
    if (!set.delete(member)) set.add(member);
    this.#render();
  }

  #render() {
    const isLarge = this.#pools.flatMap((pool) => pool.endpoints).length > ROWS_SHOWN;
    byId("endpoint-tools").hidden = !isLarge && !this.#filter.value;
    const lists = this.#pools.map((pool) => (isLarge ? this.#sorted(pool.endpoints) : pool.endpoints));
    this.#places = new Map(lists.flat().map((endpoint, place) => [endpointId(endpoint), place]));
    patch(this.#element, this.#pools.map((pool, index) => this.#card(pool, lists[index])));
  }

  #sorted(endpoints) {
    const chosenOrder = ORDERS[this.#order.value];
    const sorted = endpoints.toSorted((a, b) => chosenOrder(a, b) || NAMES.compare(a.name, b.name));
    // Rows keep their places while someone aims at one, or a click could drain the wrong server.
    if (!this.#element.querySelector("tbody:hover, tbody :focus-visible")) return sorted;
    const place = (endpoint) => this.#places.get(endpointId(endpoint)) ?? this.#places.size;
    return sorted.sort((a, b) => place(a) - place(b));
  }

  #card(pool, endpoints) {
    const mostLoad = Math.max(FULL_BAR, ...endpoints.map((endpoint) => endpoint.load));
    return h("section.card.pool", { "data-key": pool.name },
      heading(pool),
      endpoints.length > ROWS_SHOWN && map(pool, mostLoad),
      endpoints.length
        ? this.#list(pool, endpoints, mostLoad)
        : empty(...(WHEN_EMPTY[pool.phase] ?? NONE_FOUND)));
  }

  #list(pool, endpoints, mostLoad) {
    const words = this.#filter.value.toLowerCase().split(/\s+/);
    const matches = (text) => words.every((word) => text.includes(word));
    const matching = endpoints.filter((endpoint) => matches(searchText(endpoint)));
    if (!matching.length) return empty("No endpoint matches the filter");
    const inFull = this.#listedInFull.has(pool.name);
    const isOpen = (endpoint) => this.#opened.has(endpointId(endpoint));
    const shown = matching.filter((endpoint, place) => inFull || place < ROWS_SHOWN || isOpen(endpoint));
    const rows = shown.flatMap((endpoint) =>
      endpointRows(endpoint, { mostLoad, isOpen: isOpen(endpoint), isBusy: this.#drainer.isBusy(endpoint) }));
    const more = h("button", { "data-more": pool.name, "aria-expanded": inFull },
      inFull ? `Show only ${ROWS_SHOWN}` : `Show all ${count(matching.length)}`);
    return [endpointTable(rows), matching.length > ROWS_SHOWN && h("p.more", { "data-key": "more" }, more)];
  }
}

function heading(pool) {
  const moreModels = pool.model_count - MODELS_SHOWN;
  const serving = pool.endpoints.filter(isServing).length;
  return h("div.heading", null,
    h("h2", null, pool.name),
    pool.phase && pill(pool.phase, PHASE_TONES[pool.phase] ?? "info"),
    pool.models.slice(0, MODELS_SHOWN).map((model) => h("code.chip", null, model)),
    moreModels > 0 && h("span.muted", null, `+${moreModels}`),
    h("span.counts", null,
      counter(`${serving}/${pool.endpoints.length}`, "ready", pool.is_down ? "bad" : null),
      counter(count(pool.in_flight), "in flight"),
      counter(count(pool.queued), "queued", pool.queued ? "warn" : null)));
}

const counter = (value, label, tone) => h("span", null, h("b", { "data-tone": tone }, value), ` ${label}`);

// The map has a square for every endpoint. A sound one's colour deepens with its load.
function map(pool, mostLoad) {
  const squares = pool.endpoints.map(({ name, tone, load, conditions }) =>
    h("i", {
      "data-tone": tone,
      "data-pool": pool.name,
      "data-reveal": name,
      title: `${name}: ${conditions.map(({ label }) => label).join(", ")}, load ${load}`,
      style: tone === "good" ? `opacity: ${(0.25 + (0.75 * load) / mostLoad).toFixed(2)}` : "",
    }));
  // The table below says the same to a screen reader and to the keyboard.
  return h("div.map", { "data-key": "map", "aria-hidden": true }, squares);
}
