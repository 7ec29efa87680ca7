// The three answers that the page leads with: is the fleet healthy, how busy is it, and which server is slow.

import { isServing } from "./assess.js";
import { h, pill } from "./dom.js";
import { revealButton } from "./endpoints.js";
import { count, duration, percent, plural, sum } from "./format.js";

export const overview = (fleet, history) => [health(fleet, history), load(fleet), slowest(fleet)];

function answer(name, title, tone, headline, facts) {
  // Each fact is one piece, so that a line never breaks between a number and its noun.
  const pieces = facts.filter(Boolean).flatMap((fact) => [" · ", h("span.fact", null, fact)]).slice(1);
  return h("section.card.answer", { id: name, "data-tone": tone },
    h("h2", null, title),
    h("p.headline", null, headline),
    h("p.muted", null, pieces));
}

const ifAny = (amount, label) => amount > 0 && `${count(amount)} ${label}`;

function health({ verdict, pools, endpoints }, history) {
  const inState = (state) => endpoints.filter((endpoint) => endpoint.state === state).length;
  const resumed = sum(history, "resumed");
  const lately = [
    resumed > 0 && `${plural(resumed, "stream")} resumed`,
    ifAny(sum(history, "fell_back"), "fell back"),
    ifAny(sum(history, "errors"), "failed"),
  ].filter(Boolean);
  return answer("health", "Health", verdict.tone, h("strong.verdict", null, verdict.label), [
    `${count(sum(pools, "serving"))} of ${plural(endpoints.length, "endpoint")} ready`,
    ifAny(inState("ejected"), "ejected"),
    ifAny(inState("ready") - sum(pools, "serving"), "misconfigured"),
    ifAny(inState("starting"), "starting"),
    ifAny(inState("asleep"), "asleep"),
    ifAny(inState("draining"), "drained"),
    lately.length > 0 && `${lately.join(", ")} in the last 5 min`,
  ]);
}

function load({ pools, endpoints }) {
  const ready = endpoints.filter(isServing);
  const reporting = ready.filter((endpoint) => endpoint.kv_use != null);
  const held = (reason) => sum(pools.map((pool) => pool.held), reason);
  const { label, tone } = loadLevel(pools, endpoints);
  const total = sum(endpoints, "load");
  const ours = sum(endpoints, "in_flight");
  const headline = [h("strong", null, plural(total, "request")), pill(label, tone)];
  return answer("load", "Load now", tone, headline, [
    ours !== total && `${count(ours)} through llmproxy`,
    `${count(sum(pools, "queued"))} queued`,
    ifAny(held("fairness"), "held for fairness"),
    ifAny(held("cache"), "held for cache"),
    ifAny(held("background"), "held as background"),
    ifAny(sum(endpoints, "waiting"), "waiting in engines"),
    ifAny(ready.filter((endpoint) => endpoint.saturated).length, "saturated"),
    reporting.length > 0 && `KV use ${percent(sum(reporting, "kv_use") / reporting.length)}`,
  ]);
}

function loadLevel(pools, endpoints) {
  const full = pools.filter(isFull);
  if (full.length === pools.length) return { label: "full", tone: "bad" };
  if (full.length) return { label: `${plural(full.length, "pool")} full`, tone: "bad" };
  if (sum(pools, "queued") || sum(endpoints, "waiting")) return { label: "some wait", tone: "warn" };
  return sum(endpoints, "load") ? { label: "none waits", tone: "good" } : { label: "idle", tone: "plain" };
}

function isFull(pool) {
  const ready = pool.endpoints.filter((endpoint) => isServing(endpoint) && endpoint.role !== "prefill");
  return ready.length > 0 && ready.every((endpoint) => endpoint.saturated);
}

// Pools serve different models, so the slowest is the one that is farthest behind its own peers.
function slowest({ endpoints }) {
  const measured = endpoints.filter((endpoint) => isServing(endpoint) && endpoint.first_token_p50 != null);
  if (!measured.length) {
    const hint = "It takes a few streamed replies to time a server.";
    return answer("slowest", "Slowest server", "plain", h("strong.muted", null, "Not known"), [hint]);
  }
  const lag = (endpoint) => endpoint.first_token_p50 / endpoint.typical_first_token || 0;
  const [worst] = measured.sort((a, b) => b.is_slow - a.is_slow || lag(b) - lag(a));
  const hasPeers = worst.typical_first_token != null;
  const tone = worst.is_slow ? "warn" : "plain";
  const label = worst.is_slow ? "slow" : `${lag(worst).toFixed(1)}× the usual`;
  const headline = [revealButton(worst), lag(worst) > 0 && pill(label, tone)];
  return answer("slowest", "Slowest server", tone, headline, [
    `First token in ${duration(worst.first_token_p50)}`,
    hasPeers && `${duration(worst.typical_first_token)} is usual in ${worst.pool}`,
    ifAny(measured.filter((endpoint) => endpoint.is_slow).length - 1, "more slow"),
  ]);
}
