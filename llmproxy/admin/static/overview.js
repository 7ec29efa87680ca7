// The three answers that the page leads with: is the fleet healthy, how busy is it, and which server is slow.
// The proxy has worked them out. Without its `state`, none of them is known.

import { h, pill } from "./dom.js";
import { isServing, revealButton } from "./endpoints.js";
import { count, percent, plural, span, sum } from "./format.js";

const TITLES = { health: "Health", load: "Load now", slowest: "Slowest server" };
const VERDICT_TONES = { Healthy: "good", "Needs attention": "warn", Full: "warn", Degraded: "bad", Down: "bad" };
const LOAD_TONES = { idle: "plain", "none waits": "good", "some wait": "warn", full: "bad" };

export const overview = (state) =>
  state ? [health(state), load(state), slowest(state)] : Object.keys(TITLES).map((name) => unknown(name));

function answer(name, tone, headline, facts) {
  // Each fact is one piece, so that a line never breaks between a number and its noun.
  const pieces = facts.filter(Boolean).flatMap((fact) => [" · ", h("span.fact", null, fact)]).slice(1);
  return h("section.card.answer", { id: name, "data-tone": tone },
    h("h2", null, TITLES[name]),
    h("p.headline", null, headline),
    h("p.facts", null, pieces));
}

const unknown = (name, hint) => answer(name, "plain", h("strong.muted", null, "Not known"), [hint]);

const ifAny = (amount, label) => amount > 0 && `${count(amount)} ${label}`;

function health({ verdict, endpoints, history }) {
  const inState = (state) => endpoints.filter((endpoint) => endpoint.state === state).length;
  const serving = endpoints.filter(isServing).length;
  const resumed = sum(history, "resumed");
  const lately = [
    resumed > 0 && `${plural(resumed, "stream")} resumed`,
    ifAny(sum(history, "fell_back"), "fell back"),
    ifAny(sum(history, "errors"), "failed"),
  ].filter(Boolean);
  return answer("health", VERDICT_TONES[verdict.label], h("strong.verdict", null, verdict.label), [
    `${count(serving)} of ${plural(endpoints.length, "endpoint")} ready`,
    ifAny(inState("ejected"), "ejected"),
    ifAny(inState("ready") - serving, "misconfigured"),
    ifAny(endpoints.filter((endpoint) => endpoint.is_silent).length, "silent"),
    ifAny(inState("starting"), "starting"),
    ifAny(inState("asleep"), "asleep"),
    ifAny(inState("draining"), "drained"),
    lately.length > 0 && `${lately.join(", ")} in the last 5 min`,
  ]);
}

function load({ verdict, pools, endpoints }) {
  const { level, requests, waiting, longest_wait_s: longest, waiting_as_background: background } = verdict.load;
  const ready = endpoints.filter(isServing);
  const reporting = ready.filter((endpoint) => endpoint.kv_use != null);
  const inEngines = sum(endpoints, "waiting");
  const ours = sum(endpoints, "in_flight") + sum(pools, "queued");
  const tone = LOAD_TONES[level];
  return answer("load", tone, [h("strong", null, plural(requests, "request")), pill(level, tone)], [
    waiting > 0 && `${count(waiting)} waiting${longest ? `, the longest for ${span(longest)}` : ""}`,
    ifAny(inEngines, "of them in engines"),
    ifAny(background, "held as background"),
    ours < requests && `${count(ours)} through llmproxy`,
    ifAny(ready.filter((endpoint) => endpoint.saturated).length, "saturated"),
    reporting.length > 0 && `KV use ${percent(sum(reporting, "kv_use") / reporting.length)}`,
  ]);
}

function slowest({ verdict, endpoints }) {
  if (!verdict.slowest) return unknown("slowest", "No server has answered in the last 5 min.");
  const { pool, name, text } = verdict.slowest;
  const { is_silent: isSilent, speed } = endpoints.find((each) => each.pool === pool && each.name === name);
  const trouble = isSilent ? "silent" : speed.is_slow && "slow";
  const label = trouble || (speed.usual_s > 0 && `${(speed.seconds / speed.usual_s).toFixed(1)}× the usual`);
  const tone = trouble ? "warn" : "plain";
  return answer("slowest", tone, [revealButton({ pool, name }), label && pill(label, tone)], [text]);
}
