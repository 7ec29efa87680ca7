// Each key's use in the last hour, and what is left of its budgets.

import { bar, h, headings } from "./dom.js";
import { NONE, count } from "./format.js";

const BUDGETS = ["requests_per_minute", "tokens_per_minute", "tokens_per_day"];
const SUMS = ["requests", "prompt_tokens", "cached_tokens", "output_tokens", "estimated_requests"];

export function keys(configured, report) {
  const used = new Map();
  for (const row of report?.usage ?? []) {
    const sums = used.get(row.key) ?? {};
    for (const name of SUMS) sums[name] = (sums[name] ?? 0) + row[name];
    used.set(row.key, sums);
  }
  return [
    h("div.heading", null,
      h("h2", null, "Keys"),
      h("span.muted", null, `Use in the last hour, ${report?.scope === "deployment" ? "on all replicas" : "on this proxy"}`)),
    h("div.scroll", null, h("table", null,
      headings("Key", "Running", "Requests", "Prompt", "Cached", "Output",
        "Requests left a minute", "Tokens left a minute", "Tokens left a day"),
      h("tbody", null, configured.map((key) => row(key, used.get(key.name) ?? {}))))),
  ];
}

function row({ name, weight, over_limit, running, max_concurrent, budgets }, use) {
  return h("tr", { "data-key": name },
    h("td", null,
      h("div.name", { title: name }, name),
      h("div.note", null, `weight ${weight}${over_limit === "demote" ? " · demoted when over" : ""}`)),
    h("td", null, count(running), max_concurrent && h("span.muted", null, ` / ${count(max_concurrent)}`)),
    h("td", null,
      count(use.requests ?? 0),
      use.estimated_requests > 0 && h("div.note", null, `${count(use.estimated_requests)} estimated`)),
    [use.prompt_tokens, use.cached_tokens, use.output_tokens].map((tokens) => h("td", null, count(tokens ?? 0))),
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
