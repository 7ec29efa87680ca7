// The list of the requests that wait in the proxy now, the longest first.

import { h, modelName } from "./dom.js";
import { NONE, count, span, sum } from "./format.js";

export const WAITING = {
  title: "Waiting now",
  whenEmpty: ["No request waits in the proxy."],
  columns: ["Waited", "Key", "Model", "Waits for"],
  keyOf: ({ ref }) => ref,
  row,
};

export function waitingControls({ pools, waiting }, listsAll) {
  const total = Math.max(sum(pools, "queued"), waiting.length);
  const isCut = waiting.length < total;
  return [
    total > 0 && h("span.muted", null, isCut && `${count(waiting.length)} of `, count(total)),
    (isCut || listsAll) && h("button", { "data-all-waiting": "", "aria-expanded": listsAll },
      listsAll ? "Show fewer" : "Show all"),
  ];
}

// A paused list keeps the rows of requests that have had their turn.
function row({ queued_s: waited, key, model, reason, is_demoted: isDemoted, is_stale: isStale }, opener) {
  return h("button.line", opener,
    h("b", null, span(waited)),
    h("span", null, key ?? NONE),
    h("span", null, modelName(model)),
    reason && !isStale
      ? h("span", null, reason, isDemoted && ", as its key is over budget")
      : h("span.muted", null, "no longer listed"));
}
