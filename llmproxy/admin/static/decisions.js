import { bar, empty, h, headings, pill } from "./dom.js";
import { NONE, clock, count, duration, percent, plural } from "./format.js";

const SCORER_TONES = ["accent", "good", "info", "warn", "bad"];
const WAITS_FOR = { cache: "room in a cache", fairness: "its turn at a full endpoint" };
const toneOf = (index) => SCORER_TONES[index % SCORER_TONES.length];

// `opened` is the whole record of the one that is open, which a search may have found outside the list.
export function decisions(list, opened) {
  const all = opened && !list.some(({ id }) => id === opened.id) ? [opened, ...list] : list;
  if (!all.length) {
    return [empty("No requests yet", "Send one through the proxy, and see here where it went and why.")];
  }
  const columns = ["Time", "Model", "Endpoint", "Cached", "TTFT", "Outcome"];
  return [
    h("div.line.columns", null, columns.map((name) => h("span", null, name))),
    ...all.map((each) => (each.id === opened?.id ? entry(opened, true) : entry(each, false))),
  ];
}

function entry(decision, open) {
  const { id, endpoint, estimated_prompt_tokens: prompt, predicted_cached_tokens: cached } = decision;
  return h("div.decision", { "data-key": id },
    h("button.line", { "data-decision": id, "aria-expanded": open },
      h("span.muted", null, clock(decision.time)),
      h("span", null, decision.model ?? NONE),
      h("span.name", null, endpoint ?? NONE),
      h("span", { title: "Predicted share of the prompt" }, endpoint ? percent(cached / prompt) : NONE),
      h("span", null, duration(decision.ttft_s)),
      h("span", null, outcome(decision))),
    open && breakdown(decision));
}

function outcome({ status, error, endpoint, pool, is_held, held_for, fallbacks, resumes }) {
  if (is_held) return pill(`held for ${held_for}`, "warn");
  if (!status) return pool && !endpoint ? pill("queued", "warn") : pill("running", "info");
  if (status === 499 || error === "client_left") return pill("client left", "plain");
  if (!error && status < 400) {
    if (resumes.includes("resumed")) return pill("resumed", "info", `${status}`);
    if (fallbacks.length) return pill("fell back", "info", `${status}`);
  }
  return pill(error ?? `${status}`, error || status >= 400 ? "bad" : "good", `${status}`);
}

function breakdown(decision) {
  const { attempts, usage, session } = decision;
  const facts = [
    ...(decision.pinned ? [["Pinned", "only this endpoint holds the stored response"]] : []),
    ["Session", session === "moved" ? `moved from ${decision.session_endpoint}` : (session ?? NONE)],
    ["Predicted cached", `${count(decision.predicted_cached_tokens)} of ~${count(decision.estimated_prompt_tokens)}`],
    ["Reported cached", usage?.cached == null ? NONE : `${count(usage.cached)} of ${count(usage.prompt)}`],
    ["Queued", duration(decision.queued_s)],
    ...(decision.held_for ? [["Held", `${duration(decision.held_s)} for ${WAITS_FOR[decision.held_for]}`]] : []),
    ["Duration", duration(decision.duration_s)],
    ["Retries", count(decision.retries)],
    ...(decision.fallbacks.length ? [["Fallbacks", decision.fallbacks.join(", then ")]] : []),
    ...(decision.resumes.length ? [["Resumes", decision.resumes.map(resumeResult).join(", then ")]] : []),
    ...(decision.resume_obstacle ? [["Obstacle", decision.resume_obstacle]] : []),
  ];
  return h("div.breakdown", null,
    h("dl", null, facts.map(([name, value]) => h("div", null, h("dt", null, name), h("dd", null, value)))),
    attempts.length
      ? attempts.map((each, index) => attempt(each, index, attempts.length))
      : h("p.muted", null, decision.status ? "It ended before it was scheduled." : "It is not scheduled yet."),
    h("p.note", null, h("code", null, decision.id), ` · ${decision.path}`, decision.status && ` · ${decision.status}`));
}

const resumeResult = (result) => (result === "resumed" ? result : `not resumed (${result})`);

function attempt({ filters, scorers, candidates, failure }, index, total) {
  const gains = ({ scores }) => (scores ?? []).map((score, at) => Math.max(score * scorers[at].weight, 0));
  const longest = Math.max(...candidates.map((each) => gains(each).reduce((a, b) => a + b, 0))) || 1;
  return h("div.attempt", null,
    (total > 1 || failure) && h("h3", null, `Attempt ${index + 1} `, failure && pill(failure, "bad")),
    h("div.scroll", null, h("table", null,
      headings("Candidate", ...scorers.map(scorerHeading), "Weighted total"),
      h("tbody", null, candidates.map((each) => candidate(each, scorers, gains(each), longest))))),
    filters.length > 0 && h("ul.filters", null, filters.map(filter)));
}

const scorerHeading = ({ type, weight, error }, index) =>
  h("span.scorer", { "data-tone": toneOf(index), title: error }, type, h("small", null, `weight ${weight}`));

function candidate({ endpoint, chosen, scores, total, removed_by }, scorers, gains, longest) {
  const name = h("td.name", null, endpoint, chosen && h("span.tick", { title: "Chosen" }, " ✓"));
  if (!scores) {
    const why = removed_by ? `removed by ${removed_by}` : "not scored";
    return h("tr.removed", null, name, h("td", { colspan: scorers.length + 1 }, why));
  }
  const stack = h("span.stack", null, gains.flatMap((gain, at) => [...bar(gain / longest, toneOf(at)).children]));
  return h(chosen ? "tr.chosen" : "tr", null,
    name,
    scores.map((score) => h(score ? "td" : "td.muted", null, score == null ? "failed" : score.toFixed(2))),
    h("td", null, h("span.meter", null, stack, h("b", null, total.toFixed(2)))));
}

function filter({ type, rule, removed, refused }) {
  const effect = refused ? "refused the request" : `removed ${removed.length ? plural(removed.length, "endpoint") : "none"}`;
  return h("li", { title: rule || null },
    h("code.chip", null, type), ` ${effect}`, (refused || removed.length > 0) && rule && `: it ${rule}`);
}
