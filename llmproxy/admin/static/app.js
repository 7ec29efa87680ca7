// Polls the proxy, and gives what it says to each part of the page.

import { getState, setKey } from "./api.js";
import { assess } from "./assess.js";
import { batches } from "./batches.js";
import { charts } from "./charts.js";
import { DECISIONS } from "./decisions.js";
import { byId, onClick, onSubmit, patch } from "./dom.js";
import { Drainer } from "./drain.js";
import { FAILURES } from "./failures.js";
import { plural } from "./format.js";
import { setUpKeyForm } from "./key-form.js";
import { Keys } from "./keys.js";
import { showConnected, showUnreachable } from "./link.js";
import { notifyError } from "./notice.js";
import { overview } from "./overview.js";
import { Pools } from "./pools.js";
import { Problems } from "./problems.js";
import { RequestList } from "./request-list.js";
import { setUpTheme } from "./theme.js";

const POLL_MS = 1000;

const problems = new Problems(byId("problems"));
const pools = new Pools(byId("pools"), new Drainer(refresh));
const failures = new RequestList(byId("failures"), FAILURES);
const decisions = new RequestList(byId("decisions"), DECISIONS);
const keys = new Keys(byId("key-list"), refresh);

let state = null;
let latestRefresh = 0;

async function refresh() {
  const thisRefresh = ++latestRefresh;
  const answer = await getState().catch((error) => error);
  // A poll that began before a drain must not overwrite the answer that came after it.
  if (thisRefresh !== latestRefresh) return;
  if (answer instanceof Error) return showUnreachable(answer, state);
  state = answer;
  render();
  showConnected(state);
}

function render() {
  const fleet = assess(state);
  const size = `${plural(state.pools.length, "pool")} · ${plural(state.endpoints.length, "endpoint")}`;
  document.title = `${fleet.verdict.label} · llmproxy`;
  byId("summary").textContent = `${state.version} · ${size}`;
  patch(byId("overview"), overview(fleet, state.history));
  patch(byId("charts"), charts(state.history));
  problems.update(fleet.problems);
  pools.update(fleet.pools);
  byId("batches").hidden = !state.batches.length;
  patch(byId("batches"), batches(state.batches));
  failures.update(state.failures, state.time);
  decisions.update(state.decisions, state.time);
  keys.update(state.keys, state.issued);
}

async function pollForever() {
  try {
    if (!document.hidden || !state) await refresh();
  } finally {
    setTimeout(pollForever, POLL_MS);
  }
}

onSubmit(byId("find"), () => decisions.open(byId("request-id").value.trim()).catch(notifyError));
onSubmit(byId("unlock"), () => {
  setKey(byId("key").value.trim());
  byId("key").value = "";
  refresh();
});
onClick(document, "data-reveal", ({ pool, reveal }) => pools.reveal(pool, reveal));
// A hidden tab does not poll, so what it shows is old when it comes back.
document.addEventListener("visibilitychange", () => document.hidden || refresh());
setUpKeyForm(refresh);
setUpTheme();
pollForever();
