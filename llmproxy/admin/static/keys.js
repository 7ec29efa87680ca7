// Each key's use in the last hour, what is left of its budgets, and the button that revokes it.

import { getUsage, revokeKey } from "./api.js";
import { bar, h, headings, onClick, patch, pill } from "./dom.js";
import { NONE, count } from "./format.js";
import { notify, notifyError } from "./notice.js";

const USAGE_POLL_MS = 3000;
const BUDGETS = ["requests_per_minute", "tokens_per_minute", "tokens_per_day"];
const TOKENS = ["prompt_tokens", "cached_tokens", "output_tokens"];
const SUMS = ["requests", ...TOKENS, "estimated_requests"];
const NO_USE = Object.fromEntries(SUMS.map((name) => [name, 0]));

export class Keys {
  #element;
  #keys = [];
  #issued = [];
  #usage = null; // It is null while it is not known.
  #usageDueAt = 0;

  constructor(element, refresh) {
    this.#element = element;
    onClick(element, "data-revoke", ({ revoke: name }) => revoke(name).then(refresh));
  }

  update(keys, issued) {
    this.#issued = issued;
    this.#keys = keys;
    this.#render();
    if (keys.length && performance.now() >= this.#usageDueAt) this.#refreshUsage();
  }

  // Usage may come from the store, so the rest of the page does not wait for it.
  async #refreshUsage() {
    this.#usageDueAt = Infinity;
    this.#usage = await getUsage("1h").catch(() => null);
    this.#usageDueAt = performance.now() + USAGE_POLL_MS;
    this.#render();
  }

  #render() {
    this.#element.hidden = !this.#keys.length;
    patch(this.#element, card(this.#keys, this.#issued, this.#usage));
  }
}

async function revoke(name) {
  if (!confirm(`Revoke the keys that were added here as ${name}? Their clients are refused at once.`)) return;
  try {
    const { partial } = await revokeKey(name);
    notify(`${name} is revoked. ${partial ?? ""}`, partial ? "warn" : "info");
  } catch (error) {
    notifyError(error);
  }
}

function card(configured, issued, report) {
  const used = new Map();
  for (const row of report?.usage ?? []) {
    const sums = used.get(row.key) ?? {};
    for (const name of SUMS) sums[name] = (sums[name] ?? 0) + row[name];
    used.set(row.key, sums);
  }
  const scope = report?.scope === "deployment" ? "on the whole gateway" : "on this proxy";
  const revocable = new Map(issued.filter((key) => !key.expired).map((key) => [key.name, key]));
  return [
    h("div.heading", null,
      h("h2", null, "Keys"),
      h("span.muted", null, report ? `Use in the last hour, ${scope}` : "Their use is not known now")),
    h("div.scroll", { tabindex: 0 }, h("table", null,
      headings("Key", "Running", "Waiting", "Requests", "Prompt", "Cached", "Output",
        "Requests left a minute", "Tokens left a minute", "Tokens left a day", ""),
      h("tbody", null, configured.map((key) =>
        row(key, used.get(key.name) ?? (report ? NO_USE : {}), revocable.get(key.name)))))),
  ];
}

function row({ name, weight, over_limit, running, waiting, max_concurrent, budgets, ...lately }, use, issued) {
  return h("tr", { "data-key": name },
    h("td", null,
      h("div.name", null, name, troubles(lately)),
      h("div.note", null, `weight ${weight}${over_limit === "demote" ? " · demoted when over" : ""}`,
        issued?.expires && ` · expires ${issued.expires.slice(0, 10)}`)),
    h("td", null, count(running), max_concurrent && h("span.muted", null, ` / ${count(max_concurrent)}`)),
    h("td", null, waiting ? h("b", { "data-tone": "warn" }, count(waiting)) : "0"),
    h("td", null,
      count(use.requests),
      use.estimated_requests > 0 && h("div.note", null, `${count(use.estimated_requests)} estimated`)),
    TOKENS.map((kind) => h("td", null, count(use[kind]))),
    BUDGETS.map((budget) => h("td.budget", null, left(budgets[budget]))),
    h("td", null, issued && h("button", { "data-revoke": name, "aria-label": `Revoke ${name}` }, "Revoke")));
}

function troubles({ refused, demoted }) {
  const refusals = Object.values(refused).reduce((a, b) => a + b, 0);
  return [
    refusals > 0 && pill(`${count(refusals)} refused`, "bad", `In the last minute: ${Object.keys(refused)}`),
    demoted > 0 && pill(`${count(demoted)} demoted`, "warn", "Over budget, now or in the last minute"),
  ];
}

function left(budget) {
  if (!budget) return h("span.muted", { title: "No limit" }, NONE);
  const share = budget.remaining / budget.limit;
  return [
    bar(share, share < 0.1 ? "bad" : share < 0.3 ? "warn" : "good"),
    h("div.note", null, `${count(budget.remaining)} of ${count(budget.limit)}`),
  ];
}
