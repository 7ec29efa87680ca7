// The list of recent decisions: one line for each request.

import { h, modelName, pill } from "./dom.js";
import { NONE, clock, duration, percent } from "./format.js";

const CLIENT_LEFT = 499;

export const DECISIONS = {
  title: "Recent decisions",
  whenEmpty: ["No requests yet", "Send one through the proxy, and see here where it went and why."],
  columns: ["Time", "Model", "Endpoint", "Cached", "TTFT", "Outcome"],
  keyOf: ({ ref }) => ref,
  row,
};

export const RESUMED = { ...DECISIONS, whenEmpty: ["No stream has been resumed."] };

export const decisionTabs = (listsResumed) =>
  h("span.tabs", { role: "tablist" },
    h("button", { "data-tab": "all", role: "tab", "aria-selected": !listsResumed }, "All"),
    h("button", { "data-tab": "resumed", role: "tab", "aria-selected": listsResumed }, "Resumed"));

function row(decision, opener) {
  const { endpoint, estimated_prompt_tokens: prompt, predicted_cached_tokens: cached } = decision;
  const cachedShare = endpoint && prompt ? cached / prompt : null;
  return h("button.line", opener,
    h("span.muted", null, clock(decision.time)),
    h("span", null, modelName(decision.model)),
    h("span", null,
      h("span.name", null, endpoint ?? NONE),
      decision.split === "split" && h("div.note", null, `prefill on ${decision.prefill_endpoint}`)),
    h("span", { title: "Predicted share of the prompt" }, percent(cachedShare)),
    h("span", null, duration(decision.ttft_s)),
    h("span", null, decision.duration_s == null ? progress(decision) : outcome(decision)));
}

// A paused list can outlive what the proxy still says of a request, which may have ended since.
function progress({ waits_for, is_held, is_stale }) {
  const isQueued = waits_for != null;
  const label = is_held ? "held" : isQueued ? "queued" : "running";
  if (is_stale) return pill(`was ${label}`, "plain");
  return pill(label, is_held || isQueued ? "warn" : "info");
}

function outcome({ status, error, failed, fallbacks, resumes }) {
  if (status === CLIENT_LEFT || error === "client_left") return pill("client left", "plain");
  if (status >= 400) return pill(`${status}`, "bad", error);
  if (failed) return pill(error === "upstream_error" ? "error" : "cut", "bad", error);
  if (resumes.includes("resumed")) return pill("resumed", "info", `${status}`);
  if (fallbacks.length) return pill("fell back", "info", `${status}`);
  return pill(`${status}`, "good");
}
