// The list of recent decisions: one line for each request.

import { h, pill } from "./dom.js";
import { NONE, clock, duration, percent } from "./format.js";

const CLIENT_LEFT = 499;

export const DECISIONS = {
  title: "Recent decisions",
  whenEmpty: ["No requests yet", "Send one through the proxy, and see here where it went and why."],
  columns: ["Time", "Model", "Endpoint", "Cached", "TTFT", "Outcome"],
  row,
};

function row(decision, opener) {
  const { endpoint, estimated_prompt_tokens: prompt, predicted_cached_tokens: cached } = decision;
  const cachedShare = endpoint && prompt ? cached / prompt : null;
  return h("button.line", opener,
    h("span.muted", null, clock(decision.time)),
    h("span", null, decision.model ?? NONE),
    h("span", null,
      h("span.name", null, endpoint ?? NONE),
      decision.split === "split" && h("div.note", null, `prefill on ${decision.prefill_endpoint}`)),
    h("span", { title: "Predicted share of the prompt" }, percent(cachedShare)),
    h("span", null, duration(decision.ttft_s)),
    h("span", null, decision.duration_s == null ? progress(decision) : outcome(decision)));
}

// A paused list can outlive what the proxy still says of a request, which may have ended since.
function progress({ endpoint, pool, is_held, held_for, is_stale }) {
  const isQueued = pool && !endpoint;
  const label = is_held ? `held for ${held_for}` : isQueued ? "queued" : "running";
  if (is_stale) return pill(`was ${label}`, "plain");
  return pill(label, is_held || isQueued ? "warn" : "info");
}

function outcome({ status, error, fallbacks, resumes }) {
  if (status === CLIENT_LEFT || error === "client_left") return pill("client left", "plain");
  if (status >= 400) return pill(`${status}`, "bad", error);
  if (error) return pill("cut", "bad", error);
  if (resumes.includes("resumed")) return pill("resumed", "info", `${status}`);
  if (fallbacks.length) return pill("fell back", "info", `${status}`);
  return pill(`${status}`, "good");
}
