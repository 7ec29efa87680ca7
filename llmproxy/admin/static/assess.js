// Judges the fleet from the proxy's figures: each endpoint's condition, the problems, and one verdict.
// It touches no element.

import { duration, percent, sum } from "./format.js";

// A server is slow when its first token takes twice its peers' time, and at least this much longer.
const SLOW_MARGIN_S = 0.1;
const FAILURE_WINDOW_S = 60;
const NOTABLE_FAILURES = 3;
const NOTABLE_FAILURE_SHARE = 0.05;
const TONES_WORST_FIRST = ["bad", "warn", "info", "accent", "good"];
const STATE_TONES = { ready: "good", ejected: "bad", draining: "warn", asleep: "accent" };

export const worstFirst = (a, b) => TONES_WORST_FIRST.indexOf(a.tone) - TONES_WORST_FIRST.indexOf(b.tone);

// A server with the wrong key or path passes its probes, and so its `state` alone says too little.
export const isServing = (endpoint) => endpoint.state === "ready" && !endpoint.misconfigured;

const isDown = ({ health }) => health === "ejected" || health === "starting";

const isFaulty = (endpoint) => isDown(endpoint) || endpoint.misconfigured;

export function assess(state) {
  const pools = state.pools.map((pool) =>
    assessPool(pool, state.endpoints.filter((endpoint) => endpoint.pool === pool.name)));
  const problems = [
    ...state.problems.map((text) => ({ tone: text === state.partial ? "warn" : "bad", text, endpoints: [] })),
    ...pools.flatMap(poolProblems),
    ...failureProblems(state.history, state.time),
    ...endpointProblems(pools),
  ].sort(worstFirst);
  const endpoints = pools.flatMap((pool) => pool.endpoints);
  return { pools, endpoints, problems, verdict: verdict(pools, problems) };
}

function assessPool(pool, members) {
  const typical = typicalFirstTokens(members);
  const endpoints = members.map((member) => {
    const endpoint = { ...member, typical_first_token: typical.get(member.role) };
    endpoint.is_slow = isSlow(endpoint);
    endpoint.conditions = conditions(endpoint);
    endpoint.tone = endpoint.conditions.toSorted(worstFirst)[0].tone;
    return endpoint;
  });
  // A pool that scales from zero has a phase, and is meant to be empty at times.
  const shouldServe = [null, "awake", "unready"].includes(pool.phase);
  const canServe = endpoints.some((endpoint) => isServing(endpoint) && endpoint.role !== "prefill");
  const serving = endpoints.filter(isServing).length;
  return { ...pool, endpoints, serving, is_down: shouldServe && !canServe };
}

// Gives the median by role, since roles do different work. Of two servers, the faster sets the standard.
function typicalFirstTokens(endpoints) {
  const measured = endpoints.filter((endpoint) => endpoint.first_token_p50 != null);
  const typical = new Map();
  for (const role of new Set(measured.map((endpoint) => endpoint.role))) {
    const times = measured.filter((endpoint) => endpoint.role === role).map((each) => each.first_token_p50);
    times.sort((a, b) => a - b);
    if (times.length > 1) typical.set(role, times[Math.floor((times.length - 1) / 2)]);
  }
  return typical;
}

function isSlow({ state, first_token_p50: own, typical_first_token: typical }) {
  if (state !== "ready" || own == null || typical == null) return false;
  return own >= 2 * typical && own >= typical + SLOW_MARGIN_S;
}

// A drain hides the endpoint's health from `state`, so the two are shown side by side.
function conditions(endpoint) {
  const { state, problems } = endpoint;
  const found = [];
  if (state === "draining") {
    found.push({ label: endpoint.drained && !endpoint.in_flight ? "drained" : "draining", tone: "info" });
    if (isDown(endpoint)) found.push({ label: "down", tone: "bad" });
  } else if (state === "ready" && endpoint.misconfigured) {
    found.push({ label: "misconfigured", tone: "bad" });
  } else if (state === "ready" && endpoint.saturated) {
    found.push({ label: "saturated", tone: "warn" });
  } else {
    found.push({ label: state, tone: STATE_TONES[state] ?? "warn" });
  }
  if (endpoint.is_slow) found.push({ label: "slow", tone: "warn" });
  if (problems.length && !isFaulty(endpoint)) found.push({ label: "problem", tone: "warn" });
  return found;
}

function poolProblems(pool) {
  if (!pool.is_down) return [];
  let cause = "none of its endpoints is ready";
  if (!pool.endpoints.length) cause = "it has no endpoints";
  else if (pool.serving) cause = "only its prefill servers are ready";
  else if (pool.ready) cause = "its endpoints have the wrong key or path";
  return [{ tone: "bad", text: `The pool ${pool.name} cannot serve: ${cause}.`, endpoints: [] }];
}

function failureProblems(history, now) {
  const recent = history.filter((point) => point.time > now - FAILURE_WINDOW_S);
  const failed = sum(recent, "errors");
  const share = failed / sum(recent, "requests");
  if (failed < NOTABLE_FAILURES || share < NOTABLE_FAILURE_SHARE) return [];
  const text = `${percent(share)} of the last minute's requests failed. Recent failures has their messages.`;
  return [{ tone: "warn", text, endpoints: [] }];
}

// Endpoints with the same problem share one entry, so that a fault of the whole fleet is one line.
function endpointProblems(pools) {
  const byText = new Map();
  for (const pool of pools) {
    for (const endpoint of pool.endpoints) {
      for (const { tone, text } of complaints(endpoint, pool)) {
        if (!byText.has(text)) byText.set(text, { tone, text, endpoints: [] });
        byText.get(text).endpoints.push(endpoint);
      }
    }
  }
  return [...byText.values()];
}

function complaints(endpoint, pool) {
  // The proxy lists first the problem that keeps an endpoint from serving. The others are advice.
  const found = endpoint.problems.map((text, index) =>
    isFaulty(endpoint) && index === 0 ? fault(text, endpoint, pool) : { tone: "warn", text });
  if (endpoint.is_slow) {
    const usual = `the ${duration(endpoint.typical_first_token)} that is usual in the pool ${pool.name}`;
    found.push({ tone: "warn", text: `It is slow: its first token takes at least twice ${usual}.` });
  }
  return found;
}

function fault(text, endpoint, pool) {
  if (endpoint.state === "draining") return { tone: "warn", text: `It is drained. ${text}` };
  if (endpoint.state === "ready" || endpoint.state === "ejected") return { tone: "bad", text };
  // Servers are meant to be out of service while their pool sleeps or wakes.
  return { tone: pool.phase && pool.phase !== "awake" ? "info" : "warn", text };
}

function verdict(pools, problems) {
  if (pools.every((pool) => pool.is_down)) return { label: "Down", tone: "bad" };
  if (problems.some((problem) => problem.tone === "bad")) return { label: "Degraded", tone: "bad" };
  if (problems.some((problem) => problem.tone === "warn")) return { label: "Needs attention", tone: "warn" };
  return { label: "Healthy", tone: "good" };
}
