// The batch jobs that this gateway is running.

import { bar, h, headings } from "./dom.js";
import { NONE, age, count, rate } from "./format.js";

export function batches(jobs) {
  return [
    h("div.heading", null, h("h2", null, "Batch jobs"), h("span.muted", null, count(jobs.length))),
    h("div.scroll", null,
      h("table", null,
        headings("Job", "Key", "Progress", "Failed", "Lines/s", "Time left"),
        h("tbody", null, jobs.map(row)))),
  ];
}

function row({ id, key, left, completed, failed, rate: linesPerSecond }) {
  const done = completed + failed;
  const total = done + left;
  return h("tr", { "data-key": id },
    h("td", null, h("code", null, id)),
    h("td", null, key || NONE),
    h("td", null, bar(total && done / total, "accent"), total ? `${count(done)} of ${count(total)}` : "Validating"),
    h(failed ? "td.bad" : "td", null, count(failed)),
    h("td", null, rate(linesPerSecond)),
    h("td", null, linesPerSecond ? age(left / linesPerSecond) : NONE));
}
