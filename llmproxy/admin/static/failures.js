// The list of recent failures, each with the whole message that its client got.

import { h, pill } from "./dom.js";
import { moment } from "./format.js";

export const FAILURES = {
  title: "Recent failures",
  whenEmpty: ["No request has failed."],
  rowShowsMessage: true,
  row,
};

function row(failure, opener) {
  const { status, error, requested_model: model, endpoint, key, message } = failure;
  // The message is outside the button, so that it can be selected and copied.
  return [
    h("button.failure", opener,
      h("span.muted", null, moment(failure.time)),
      pill([status, error].filter(Boolean).join(" "), "bad"),
      model && h("span.name", null, model),
      endpoint && h("span.muted", null, `on ${endpoint}`),
      key && h("span.muted", null, `key ${key}`)),
    h("p.message", null, message),
  ];
}
