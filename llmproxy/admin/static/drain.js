// Drains and restores endpoints.
//
// Drain turns into Restore under the operator's finger. So an endpoint's button takes no second press
// until the first has been answered and the new label has been on show for a moment.

import { drainOrRestore } from "./api.js";
import { isServing } from "./assess.js";
import { notify, notifyError } from "./notice.js";

const SETTLE_MS = 1000;

export const endpointId = ({ pool, name }) => JSON.stringify([pool, name]);

export class Drainer {
  #refresh;
  #busy = new Set();

  constructor(refresh) {
    this.#refresh = refresh;
  }

  isBusy(endpoint) {
    return this.#busy.has(endpointId(endpoint));
  }

  // `action` is "drain" or "restore". `render` is called whenever `isBusy` changes.
  async press(action, endpoint, pool, render) {
    if (this.isBusy(endpoint)) return;
    const isLast = action === "drain" && isLastToServe(endpoint, pool);
    if (isLast && !confirm(`No other endpoint of ${pool.name} can serve. Drain ${endpoint.name}?`)) return;
    this.#busy.add(endpointId(endpoint));
    render();
    try {
      const { partial } = await drainOrRestore(action, pool.name, endpoint.name);
      const done = `${endpoint.name} is ${action === "drain" ? "draining" : "restored"}.`;
      // Processes that could not be reached may not have applied the change.
      notify(partial ? `${done} ${partial}` : done, partial ? "warn" : "info");
    } catch (error) {
      notifyError(error);
    }
    await this.#refresh();
    setTimeout(() => {
      this.#busy.delete(endpointId(endpoint));
      render();
    }, SETTLE_MS);
  }
}

function isLastToServe(endpoint, pool) {
  const serving = pool.endpoints.filter((each) => isServing(each) && each.role !== "prefill");
  return serving.length === 1 && serving[0] === endpoint;
}
