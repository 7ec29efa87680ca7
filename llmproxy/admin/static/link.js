// Says whether the page is in touch with the proxy, so that old figures never pass for current ones.

import { hasKey } from "./api.js";
import { byId, patch } from "./dom.js";
import { clock } from "./format.js";

const LINKS = {
  live: { label: "Live", tone: "good" },
  draining: { label: "Draining", tone: "warn" },
  locked: { label: "Locked", tone: "warn" },
  disconnected: { label: "Disconnected", tone: "bad" },
};

export const showTitle = (label) => (document.title = `${label} · llmproxy`);

export const showConnected = (state) => show(state.draining ? "draining" : "live", state);

// `state` is the last one that was read, or null.
export function showUnreachable(error, state) {
  const link = error.status === 401 ? "locked" : "disconnected";
  const cause = error.status ? error.message : "The proxy does not answer.";
  const age = state ? ` What you see is from ${clock(state.time)}.` : "";
  patch(byId("offline"), [new Text(`${cause}${age} Trying again every second.`)]);
  showTitle(LINKS[link].label);
  show(link, state);
}

function show(link, state) {
  const isNew = document.body.dataset.link !== link;
  document.body.dataset.link = link;
  patch(byId("link"), [new Text(LINKS[link].label)]);
  byId("link").dataset.tone = LINKS[link].tone;
  byId("unlock").hidden = link !== "locked";
  if (isNew && link === "locked") byId("key").focus();
  byId("wrong-key").hidden = !hasKey();
  byId("offline").hidden = link !== "disconnected";
  const main = document.querySelector("main");
  main.hidden = link === "locked" || !state;
  main.inert = link === "disconnected";
  byId("find").hidden = main.hidden;
}
