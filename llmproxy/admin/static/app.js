// Polls the proxy, keeps the page's state and handles what the operator does.

import { charts } from "./charts.js";
import { decisions } from "./decisions.js";
import { h, patch } from "./dom.js";
import { clock, plural } from "./format.js";
import { keys } from "./keys.js";
import { pools } from "./pools.js";

const POLL_MS = 1000;
const USAGE_POLL_MS = 3000;
const TIMEOUT_MS = 5000;
const NOTICE_MS = 6000;

const $ = (id) => document.getElementById(id);
const page = { state: null, listed: [], opened: null, noticeTimer: 0, usage: null, usageDueAt: 0 };

async function ask(path, query = {}, method = "GET") {
  const key = sessionStorage.getItem("key");
  const reply = await fetch(`${path}?${new URLSearchParams(query)}`, {
    method,
    headers: key ? { Authorization: `Bearer ${key}` } : {},
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  const body = await reply.json();
  if (!reply.ok) throw Object.assign(new Error(body.error.message), { status: reply.status });
  return body;
}

const askDecision = (id) => ask("api/decisions/", { id });

async function refresh() {
  try {
    page.state = await ask("dashboard/state");
  } catch (error) {
    return showLink(error.status === 401 ? "locked" : "disconnected");
  }
  if (page.state.keys.length && performance.now() >= page.usageDueAt) refreshUsage();
  const opened = page.opened;
  if (opened && !opened.status) {
    const latest = await askDecision(opened.id).catch(() => opened);
    if (page.opened === opened) page.opened = latest;
  }
  showLink(page.state.draining ? "draining" : "live");
  render();
}

// Usage may come from the store, so the rest of the page does not wait for it.
async function refreshUsage() {
  page.usageDueAt = Infinity;
  page.usage = await ask("api/usage", { since: "1h" }).catch(() => page.usage);
  page.usageDueAt = performance.now() + USAGE_POLL_MS;
  render();
}

function showLink(link) {
  const { state } = page;
  document.body.dataset.link = link;
  patch($("link"), [new Text(link[0].toUpperCase() + link.slice(1))]);
  $("link").dataset.tone = { live: "good", disconnected: "bad" }[link] ?? "warn";
  $("unlock").hidden = link !== "locked";
  $("wrong-key").hidden = !sessionStorage.getItem("key");
  $("offline").hidden = link !== "disconnected";
  const age = state ? ` What you see is from ${clock(state.time)}.` : "";
  patch($("offline"), [new Text(`The proxy does not answer.${age} Trying again every second.`)]);
  $("problems").hidden = link === "locked";
  const main = document.querySelector("main");
  main.hidden = link === "locked" || !state;
  main.inert = link === "disconnected";
}

function render() {
  const { state } = page;
  // The list holds still while someone reads it or aims at a row.
  const paused = page.opened || (page.listed.length && $("decisions").matches(":hover, :has(:focus-visible)"));
  const latest = (row) => state.decisions.find(({ id }) => id === row.id) ?? row;
  page.listed = paused ? page.listed.map(latest) : state.decisions;
  $("paused").textContent = paused ? "paused" : "";
  const fleet = `${plural(state.pools.length, "pool")} · ${plural(state.endpoints.length, "endpoint")}`;
  $("summary").textContent = `${state.version} · ${fleet}`;
  patch($("charts"), charts(state.history));
  patch($("problems"), state.problems.map((problem) => h("p.banner", null, problem)));
  $("keys").hidden = !state.keys.length;
  patch($("keys"), keys(state.keys, page.usage));
  patch($("pools"), pools(state));
  patch($("decisions"), decisions(page.listed, page.opened));
}

function notify(error) {
  $("notice").textContent = error.status ? error.message : "The proxy did not answer.";
  $("notice").hidden = false;
  clearTimeout(page.noticeTimer);
  page.noticeTimer = setTimeout(() => ($("notice").hidden = true), NOTICE_MS);
}

async function open(id) {
  page.opened = id == null ? null : await askDecision(id);
  render();
  document.querySelector(".breakdown")?.parentNode.scrollIntoView({ block: "nearest" });
}

async function hold({ action, pool, endpoint }) {
  const last = page.state.pools.find(({ name }) => name === pool).ready === 1;
  if (action === "drain" && last && !confirm(`Only one endpoint of ${pool} is ready. Drain ${endpoint}?`)) return;
  await ask(`api/${action}`, { pool, endpoint }, "POST");
  await refresh();
}

document.addEventListener("click", ({ target }) => {
  const data = target.closest("button")?.dataset ?? {};
  if (data.action) hold(data).catch(notify);
  if (data.decision) open(data.decision === page.opened?.id ? null : data.decision).catch(notify);
});

$("find").addEventListener("submit", (event) => {
  event.preventDefault();
  open($("request-id").value.trim()).catch(notify);
});

$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  $("key").value = "";
  refresh();
});

const root = document.documentElement;
const systemDark = matchMedia("(prefers-color-scheme: dark)");
const applyTheme = () => (root.dataset.theme = localStorage.getItem("theme") ?? (systemDark.matches ? "dark" : "light"));
systemDark.addEventListener("change", applyTheme);
$("theme").addEventListener("click", () => {
  localStorage.setItem("theme", root.dataset.theme === "dark" ? "light" : "dark");
  applyTheme();
});
applyTheme();

async function pollForever() {
  try {
    if (!document.hidden || !page.state) await refresh();
  } finally {
    setTimeout(pollForever, POLL_MS);
  }
}
pollForever();
