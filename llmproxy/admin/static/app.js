// Polls the proxy, and gives what it says to each part of the page.

import { getState, setKey } from "./api.js";
import { batches } from "./batches.js";
import { charts } from "./charts.js";
import { DECISIONS, RESUMED, decisionTabs } from "./decisions.js";
import { byId, ignoreHeldKeys, onClick, onSubmit, patch } from "./dom.js";
import { Drainer } from "./drain.js";
import { FAILURES } from "./failures.js";
import { plural } from "./format.js";
import { setUpKeyForm } from "./key-form.js";
import { Keys } from "./keys.js";
import { showConnected, showTitle, showUnreachable } from "./link.js";
import { notifyError } from "./notice.js";
import { overview } from "./overview.js";
import { Pools } from "./pools.js";
import { Problems } from "./problems.js";
import { RequestList } from "./request-list.js";
import { setUpTheme } from "./theme.js";
import { WAITING, waitingControls } from "./waiting.js";

const POLL_MS = 1000;
// A hidden tab goes on polling, because its title shows the verdict.
const HIDDEN_POLL_MS = 5000;

const drainer = new Drainer(refresh);
const problems = new Problems(byId("problems"));
const pools = new Pools(byId("pools"), drainer);
const waiting = new RequestList(byId("waiting"), WAITING);
const failures = new RequestList(byId("failures"), FAILURES);
const decisions = new RequestList(byId("decisions"), DECISIONS);
const keys = new Keys(byId("key-list"), refresh);

let state = null;
let latestRefresh = 0;
let timer = 0;
let listsAllWaiting = false;
let listsResumed = false;

async function refresh() {
  const thisRefresh = ++latestRefresh;
  clearTimeout(timer);
  const answer = await getState(listsAllWaiting).catch((error) => error);
  // A poll that began before a drain must not overwrite the answer that came after it.
  if (thisRefresh !== latestRefresh) return;
  timer = setTimeout(refresh, document.hidden ? HIDDEN_POLL_MS : POLL_MS);
  if (answer instanceof Error) {
    if (state) patch(byId("overview"), overview(null));
    return showUnreachable(answer, state);
  }
  state = answer;
  drainer.noteMoves(() => {
    render();
    showConnected(state);
  });
}

function render() {
  const size = `${plural(state.pools.length, "pool")} · ${plural(state.endpoints.length, "endpoint")}`;
  showTitle(state.verdict.label);
  byId("summary").textContent = `${state.version} · ${size}`;
  patch(byId("overview"), overview(state));
  patch(byId("charts"), charts(state.history));
  problems.update(state.verdict.problems);
  pools.update(state);
  byId("batches").hidden = !state.batches.length;
  patch(byId("batches"), batches(state));
  waiting.update(state.waiting, state.time, () => waitingControls(state, listsAllWaiting));
  failures.update(state.failures, state.time);
  const listed = listsResumed ? state.resumed : state.decisions;
  decisions.update(listed, state.time, () => decisionTabs(listsResumed));
  keys.update(state.keys, state.issued);
}

onSubmit(byId("find"), () => decisions.open(byId("request-id").value.trim()).catch(notifyError));
onSubmit(byId("unlock"), () => {
  setKey(byId("key").value.trim());
  byId("key").value = "";
  refresh();
});
onClick(document, "data-reveal", ({ pool, reveal }) => pools.reveal(pool, reveal));
onClick(document, "data-find", ({ find, ref }) => decisions.open(find, ref).catch(notifyError));
onClick(document, "data-tab", ({ tab }) => {
  listsResumed = tab === "resumed";
  decisions.restart(listsResumed ? RESUMED : DECISIONS);
  render();
});
onClick(document, "data-all-waiting", () => {
  listsAllWaiting = !listsAllWaiting;
  waiting.restart(WAITING);
  refresh();
});
// A browser may stop a hidden tab altogether, and its title would then be the last thing that it knew.
document.addEventListener("freeze", () => showTitle("Unknown"));
document.addEventListener("resume", refresh);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
ignoreHeldKeys();
setUpKeyForm(refresh);
setUpTheme();
refresh();
