// A short-lived message that answers something the operator did.

import { byId } from "./dom.js";

const SHOWN_MS = 6000;

let timer = 0;

export function notify(text, tone) {
  const notice = byId("notice");
  notice.textContent = text;
  notice.dataset.tone = tone;
  notice.hidden = false;
  clearTimeout(timer);
  timer = setTimeout(() => (notice.hidden = true), SHOWN_MS);
}

export const notifyError = (error) =>
  notify(error.status ? error.message : "The proxy did not answer.", "bad");
