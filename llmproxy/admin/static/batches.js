// The batch jobs that this gateway is running, and why any of them waits.

import { bar, h, headings } from "./dom.js";
import { NONE, age, count, rate } from "./format.js";

const OBSTACLES = {
  no_endpoint: "no server has its model now",
  model_not_found: "no server lists its model yet",
  storage_full: "its results have no room (batches.max_storage)",
  storage_unavailable: "its results cannot be stored",
  rate_limit_exceeded: "its key's budget is used up",
  too_many_concurrent_requests: "its key is at max_concurrent",
  queue_full: "the wait queue is full",
  wake_timeout: "its pool has not woken",
  activation_failed: "its pool could not be woken",
  shutting_down: "the proxy is shutting down",
};

export function batches({ batches: jobs, verdict }) {
  const isCrowded = verdict.load.waiting_as_background > 0;
  return [
    h("div.heading", null, h("h2", null, "Batch jobs"), h("span.muted", null, count(jobs.length))),
    h("div.scroll", { tabindex: 0 },
      h("table", null,
        headings("Job", "Progress", "Failed", "Lines/s", "Time left"),
        h("tbody", null, jobs.map((job) => row(job, isCrowded))))),
  ];
}

function row({ id, key, left, completed, failed, obstacle, rate: linesPerSecond }, isCrowded) {
  const done = completed + failed;
  const total = done + left;
  const cause = obstacle && (OBSTACLES[obstacle] ?? `its lines get ${obstacle.replaceAll("_", " ")}`);
  return h("tr", { "data-key": id },
    h("td.job", null,
      h("code", null, id),
      h("div.note", null, [key && `key ${key}`, !cause && isCrowded && "waits for spare capacity"]
        .filter(Boolean).join(" · ")),
      cause && h("b", { "data-tone": "warn" }, `Paused: ${cause}`)),
    h("td", null, bar(total && done / total, "accent"), total ? `${count(done)} of ${count(total)}` : "Validating"),
    h(failed ? "td.bad" : "td", null, count(failed)),
    h("td", null, rate(linesPerSecond)),
    h("td", null, linesPerSecond && !cause ? age(left / linesPerSecond) : NONE));
}
