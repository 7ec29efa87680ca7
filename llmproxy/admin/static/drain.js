// Drains and restores endpoints.
//
// Drain turns into Restore under the operator's finger. So an endpoint's button takes no second press
// until the first has been answered and the new label has been on show for a moment. And a button that
// has just moved may have taken the place of the one that was aimed at, so it asks first.

import { drainOrRestore } from "./api.js";
import { notify, notifyError } from "./notice.js";

const SETTLE_MS = 1000;
const AIMING_MS = 2000;
const NOTICEABLE_PX = 4;

export const endpointId = ({ pool, name }) => JSON.stringify([pool, name]);

export class Drainer {
  #refresh;
  #busy = new Set();
  #movedAt = new WeakMap(); // By button.

  constructor(refresh) {
    this.#refresh = refresh;
  }

  isBusy(endpoint) {
    return this.#busy.has(endpointId(endpoint));
  }

  // Runs `change`, which the operator did not ask for, and notes the buttons that it moves.
  noteMoves(change) {
    const before = buttonPlaces();
    change();
    for (const [button, top] of before.size ? buttonPlaces() : []) {
      const hasStayed = Math.abs(top - before.get(button)) < NOTICEABLE_PX;
      if (!hasStayed && top > 0 && top < innerHeight) this.#movedAt.set(button, performance.now());
    }
  }

  // `render` is called whenever `isBusy` changes.
  async press(button, render) {
    const { action, pool, endpoint: name } = button.dataset;
    if (this.isBusy({ pool, name })) return;
    const hasMoved = performance.now() - this.#movedAt.get(button) < AIMING_MS;
    if (hasMoved && !confirm(`The rows have just moved. ${button.textContent} ${name}?`)) return;
    this.#busy.add(endpointId({ pool, name }));
    render();
    await send(action, pool, name).catch(notifyError);
    await this.#refresh();
    setTimeout(() => {
      this.#busy.delete(endpointId({ pool, name }));
      render();
    }, SETTLE_MS);
  }
}

const buttonPlaces = () =>
  new Map([...document.querySelectorAll("[data-action]")].map((each) => [each, each.getBoundingClientRect().top]));

// The proxy knows whether this is a model's last server. What the page shows may be a second old.
async function send(action, pool, endpoint) {
  const answer = await drainOrRestore(action, { pool, endpoint, unless_last: 1 }).catch((error) => {
    if (error.code !== "last_endpoint") throw error;
    return confirm(`${error.message} Drain ${endpoint}?`) && drainOrRestore(action, { pool, endpoint });
  });
  if (!answer) return;
  const done = `${endpoint} is ${action === "drain" ? "draining" : "restored"}.`;
  // Processes that could not be reached may not have applied the change.
  notify(answer.partial ? `${done} ${answer.partial}` : done, answer.partial ? "warn" : "info");
}
