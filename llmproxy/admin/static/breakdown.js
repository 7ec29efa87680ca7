// How one request was routed: its facts, and each attempt's candidates, scores and filters.

import { facts, h, headings, pill, segment } from "./dom.js";
import { NONE, count, duration, moment, plural } from "./format.js";

const SCORER_TONES = ["accent", "good", "info", "warn", "bad"];
const toneOf = (index) => SCORER_TONES[index % SCORER_TONES.length];

export function breakdown(decision, { rowShowsMessage }) {
  const { attempts, status, message } = decision;
  return h("div.breakdown", null,
    message && !rowShowsMessage && h("p.message", null, message),
    facts(requestFacts(decision)),
    attempts.length
      ? attempts.map((each, index) => attempt(each, attemptTitle(attempts, index)))
      : h("p.muted", null, status ? "It ended before it was scheduled." : "It is not scheduled yet."),
    h("p.note", null, h("code", null, decision.id), ` · ${decision.path}`, status && ` · ${status}`),
    decision.same_id.length > 0 && sameId(decision));
}

// An SDK that retries may send the same id again.
function sameId({ id, same_id: others }) {
  const opener = ({ ref, time, status, error }) =>
    h("button", { "data-find": id, "data-ref": ref }, [moment(time), status ?? "running", error].join(" "));
  return h("p.same-id", null, "Other requests with this id:", others.map(opener));
}

function requestFacts(decision) {
  const { usage, session, held_reason: heldFor, reason, engine_wait_s: inEngine } = decision;
  const { predicted_cached_tokens: predicted, estimated_prompt_tokens: prompt } = decision;
  return [
    ["Model", decision.requested_model ?? decision.model],
    ["Key", decision.key],
    ["Error", decision.error],
    ["Pinned", decision.pinned ? "only this endpoint holds the stored response" : null],
    ["Session", session === "moved" ? `moved from ${decision.session_endpoint}` : session],
    ["Predicted cached", `${count(predicted)} of ~${count(prompt)}`],
    ["Reported cached", usage?.cached == null ? NONE : `${count(usage.cached)} of ${count(usage.prompt)}`],
    ["Queued", `${duration(decision.queued_s)}${reason ? ` so far, for ${reason}` : ""}`],
    ["In engine", inEngine != null && `${duration(inEngine)} so far, probably in its queue`],
    ["Demoted", decision.is_demoted && "its key was over a budget"],
    ["Held", heldFor && `${duration(decision.held_s)} for ${heldFor}`],
    ["Duration", duration(decision.duration_s)],
    ["Retries", count(decision.retries)],
    ["Prefill on", decision.split === "split" && decision.prefill_endpoint],
    ["Not split", decision.split_reason],
    ["Fallbacks", decision.fallbacks.join(", then ")],
    ["Resumes", decision.resumes.map(resumeResult).join(", then ")],
    ["Obstacle", decision.resume_obstacle],
  ];
}

const resumeResult = (result) => (result === "resumed" ? result : `not resumed (${result})`);

// A prefill leg follows the decode attempt that it works for, and is no retry.
function attemptTitle(attempts, index) {
  const { leg, failure } = attempts[index];
  if (attempts.length === 1 && !failure) return null;
  const number = attempts.slice(0, index + 1).filter((each) => each.leg !== "prefill").length;
  return leg ? `Attempt ${number}: ${leg}` : `Attempt ${number}`;
}

function attempt({ filters, scorers, candidates, failure }, title) {
  const gains = ({ scores }) => (scores ?? []).map((score, at) => Math.max(score * scorers[at].weight, 0));
  const longest = Math.max(...candidates.map((each) => gains(each).reduce((a, b) => a + b, 0))) || 1;
  return h("div.attempt", null,
    title && h("h3", null, `${title} `, failure && pill(failure, "bad")),
    // The total comes before the scores, so that it stays in sight however many scorers there are.
    h("div.scroll.inner", { tabindex: 0 }, h("table", null,
      headings("Candidate", "Total", ...scorers.map(scorerHeading)),
      h("tbody", null, candidates.map((each) => candidate(each, scorers, gains(each), longest))))),
    filters.length > 0 && h("ul.filters", null, filters.map(filter)));
}

const scorerHeading = ({ type, weight, error }, index) =>
  h("span.scorer", { "data-tone": toneOf(index), title: error }, type, h("small", null, `weight ${weight}`));

function candidate({ endpoint, rank, chosen, scores, total, removed_by }, scorers, gains, longest) {
  const name = h("td.name", null,
    endpoint,
    rank != null && h("span.muted", null, ` rank ${rank}`),
    chosen && h("span.tick", { title: "Chosen" }, " ✓"));
  if (!scores) {
    const why = removed_by ? `removed by ${removed_by}` : "not scored";
    return h("tr.removed", null, name, h("td", { colspan: scorers.length + 1 }, why));
  }
  const stack = h("span.stack", null, gains.map((gain, at) => segment(gain / longest, toneOf(at))));
  return h(chosen ? "tr.chosen" : "tr", null,
    name,
    h("td", null, h("span.meter", null, stack, h("b", null, total.toFixed(2)))),
    scores.map((score) => h(score ? "td" : "td.muted", null, score == null ? "failed" : score.toFixed(2))));
}

function filter({ type, rule, removed, refused }) {
  const amount = removed.length ? plural(removed.length, "endpoint") : "none";
  const effect = refused ? "refused the request" : `removed ${amount}`;
  return h("li", { title: rule || null },
    h("code.chip", null, type), ` ${effect}`, (refused || removed.length > 0) && rule && `: it ${rule}`);
}
