// Each key's use in the last hour, and what is left of its budgets.

import { getUsage } from "./api.js";
import { bar, h, headings, patch } from "./dom.js";
import { NONE, count } from "./format.js";

const USAGE_POLL_MS = 3000;
const BUDGETS = ["requests_per_minute", "tokens_per_minute", "tokens_per_day"];
const TOKENS = ["prompt_tokens", "cached_tokens", "output_tokens"];
const SUMS = ["requests", ...TOKENS, "estimated_requests"];

export class Keys {
  #element;
  #keys = [];
  #usage = null;
  #usageDueAt = 0;

  constructor(element) {
    this.#element = element;
  }

  update(keys) {
    this.#keys = keys;
    this.#render();
    if (keys.length && performance.now() >= this.#usageDueAt) this.#refreshUsage();
  }

  // Usage may come from the store, so the rest of the page does not wait for it.
  async #refreshUsage() {
    this.#usageDueAt = Infinity;
    this.#usage = await getUsage("1h").catch(() => this.#usage);
    this.#usageDueAt = performance.now() + USAGE_POLL_MS;
    this.#render();
  }

  #render() {
    this.#element.hidden = !this.#keys.length;
    patch(this.#element, card(this.#keys, this.#usage));
  }
}

function card(configured, report) {
  const used = new Map();
  for (const row of report?.usage ?? []) {
    const sums = used.get(row.key) ?? {};
    for (const name of SUMS) sums[name] = (sums[name] ?? 0) + row[name];
    used.set(row.key, sums);
  }
  const scope = report?.scope === "deployment" ? "on all replicas" : "on this proxy";
  return [
    h("div.heading", null,
      h("h2", null, "Keys"),
      h("span.muted", null, `Use in the last hour, ${scope}`)),
    h("div.scroll", { tabindex: 0 }, h("table", null,
      headings("Key", "Running", "Requests", "Prompt", "Cached", "Output",
        "Requests left a minute", "Tokens left a minute", "Tokens left a day"),
      h("tbody", null, configured.map((key) => row(key, used.get(key.name) ?? {}))))),
  ];
}

function row({ name, weight, over_limit, running, max_concurrent, budgets }, use) {
  return h("tr", { "data-key": name },
    h("td", null,
      h("div.name", null, name),
      h("div.note", null, `weight ${weight}${over_limit === "demote" ? " · demoted when over" : ""}`)),
    h("td", null, count(running), max_concurrent && h("span.muted", null, ` / ${count(max_concurrent)}`)),
    h("td", null,
      count(use.requests ?? 0),
      use.estimated_requests > 0 && h("div.note", null, `${count(use.estimated_requests)} estimated`)),
    TOKENS.map((kind) => h("td", null, count(use[kind] ?? 0))),
    BUDGETS.map((budget) => h("td.budget", null, left(budgets[budget]))));
}

function left(budget) {
  if (!budget) return h("span.muted", { title: "No limit" }, NONE);
  const share = budget.remaining / budget.limit;
  return [
    bar(share, share < 0.1 ? "bad" : share < 0.3 ? "warn" : "good"),
    h("div.note", null, `${count(budget.remaining)} of ${count(budget.limit)}`),
  ];
}
