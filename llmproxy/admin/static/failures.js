// The list of recent failures, each with the whole message that its client got. Repeats share a row.

import { h, pill } from "./dom.js";
import { count, moment } from "./format.js";

export const FAILURES = {
  title: "Recent failures",
  whenEmpty: ["No request has failed."],
  rowShowsMessage: true,
  keyOf: ({ group }) => group,
  row,
};

function row(failure, opener) {
  const { status, error, requested_model: model, endpoint, key, message, repeats, since } = failure;
  // A stream has sent its status before it fails.
  const label = [status >= 400 ? status : "stream", error].filter(Boolean).join(" ");
  // The message is outside the button, so that it can be selected and copied.
  return [
    h("button.failure", opener,
      h("span.muted", null, moment(failure.time)),
      pill(label, "bad"),
      model && h("span.name", null, model),
      key && h("span.muted", null, `key ${key}`),
      repeats > 1 && h("b", null, `${count(repeats)} times since ${moment(since)}`),
      endpoint && h("span.muted", null, `${repeats > 1 ? "last on" : "on"} ${endpoint}`)),
    h("p.message", null, message),
  ];
}
