// The list of the requests that wait now, in the proxy or in an engine, the longest first.

import { h, modelName } from "./dom.js";
import { NONE, count, span, sum } from "./format.js";

export const WAITING = {
  title: "Waiting now",
  whenEmpty: ["None of the proxy's requests waits."],
  columns: ["Waited", "Key", "Model", "Waits for"],
  keyOf: ({ ref }) => ref,
  row,
};

export function waitingControls({ pools, endpoints, waiting, waiting_limit: limit }, listsAll) {
  // An engine's queue may also have others' requests, so only a list that is full can have been cut.
  const inEngines = endpoints.reduce((all, each) => all + Math.min(each.waiting ?? 0, each.in_flight), 0);
  const total = Math.max(waiting.length >= limit ? sum(pools, "queued") + inEngines : 0, waiting.length);
  const isCut = waiting.length < total;
  return [
    total > 0 && h("span.muted", null, isCut && `${count(waiting.length)} of `, count(total)),
    (isCut || listsAll) && h("button", { "data-all-waiting": "", "aria-expanded": listsAll },
      listsAll ? "Show fewer" : "Show all"),
  ];
}

// A paused list keeps the rows of requests that have had their turn.
function row(request, opener) {
  const { queued_s: queued, engine_wait_s: inEngine, key, model, is_demoted: isDemoted, is_stale: isStale } = request;
  const waited = queued + (inEngine ?? 0);
  const reason = inEngine == null ? request.reason : `room in ${request.endpoint}`;
  return h("button.line", opener,
    h("b", null, waited ? span(waited) : NONE),
    h("span", null, key ?? NONE),
    h("span", null, modelName(model)),
    reason && !isStale
      ? h("span", null, reason, isDemoted && ", as its key is over budget")
      : h("span.muted", null, "no longer listed"));
}
