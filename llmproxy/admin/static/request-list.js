// A live list of requests, in which one can be opened to see how it was routed.
//
// The list holds still while a request is open, and for a moment after the pointer or the keyboard has
// moved in it. Whenever it does, its heading says so and gives the list's age.

import { getDecision } from "./api.js";
import { breakdown } from "./breakdown.js";
import { empty, h, onClick, patch, pill } from "./dom.js";
import { age } from "./format.js";
import { notifyError } from "./notice.js";

const AIMING_MS = 4000;

export class RequestList {
  #element;
  #kind;
  #latest = [];
  #now = 0; // This and `#listedAt` are by the proxy's clock.
  #listed = [];
  #listedAt = 0;
  #aimingUntil = 0;
  #opened = null; // This is the whole record, which a search may have found outside the list.

  // `kind` has the list's `title`, its `whenEmpty` texts, its `columns` and a `row` function.
  constructor(element, kind) {
    this.#element = element;
    this.#kind = kind;
    for (const type of ["pointermove", "pointerdown", "keydown", "focusin", "wheel"]) {
      element.addEventListener(type, ({ target }) => {
        if (target.closest(".request")) this.#aimingUntil = performance.now() + AIMING_MS;
      }, { passive: true });
    }
    element.addEventListener("keydown", ({ key }) => key === "Escape" && this.#close());
    onClick(element, "data-resume", () => this.#resume());
    onClick(element, "data-decision", ({ decision: id }) => {
      if (id === this.#opened?.id) this.#close();
      else this.open(id).catch(notifyError);
    });
  }

  update(requests, now) {
    this.#latest = requests;
    this.#now = now;
    this.#render();
    if (this.#opened && !hasEnded(this.#opened) && !this.#opened.is_stale) this.#followOpened();
  }

  async open(id) {
    this.#opened = await getDecision(id);
    this.#render();
    const button = this.#openedButton();
    button.focus({ preventScroll: true });
    button.parentNode.scrollIntoView({ block: "nearest" });
  }

  #openedButton() {
    return this.#element.querySelector("[data-decision][aria-expanded=true]");
  }

  #close() {
    this.#openedButton()?.focus({ preventScroll: true });
    this.#opened = null;
    this.#render();
  }

  #resume() {
    this.#opened = null;
    this.#aimingUntil = 0;
    this.#render();
    // The button that had the focus is gone.
    const list = this.#element.querySelector(".list");
    list.focus({ preventScroll: true });
    list.scrollTop = 0;
  }

  async #followOpened() {
    const opened = this.#opened;
    // The proxy forgets even a running request once enough others have come.
    const latest = await getDecision(opened.id)
      .catch((error) => ({ ...opened, is_stale: error.status === 404 }));
    if (this.#opened !== opened) return;
    this.#opened = latest;
    this.#render();
  }

  #render() {
    const isPaused = this.#opened != null || performance.now() < this.#aimingUntil;
    if (isPaused) {
      const latest = new Map(this.#latest.map((request) => [request.id, request]));
      this.#listed = this.#listed.map((request) => latest.get(request.id) ?? { ...request, is_stale: true });
    } else {
      this.#listed = this.#latest;
      this.#listedAt = this.#now;
    }
    const pause = [
      pill(`Paused for ${age(this.#now - this.#listedAt)}`, "warn"),
      h("button.end", { "data-resume": "" }, "Resume"),
    ];
    patch(this.#element, [
      h("div.heading", null, h("h2", null, this.#kind.title), isPaused && pause),
      h("div.list", { tabindex: -1 }, this.#rows()),
    ]);
  }

  #rows() {
    const { whenEmpty, columns, row } = this.#kind;
    const opened = this.#opened;
    const isListed = this.#listed.some(({ id }) => id === opened?.id);
    const requests = opened && !isListed ? [opened, ...this.#listed] : this.#listed;
    if (!requests.length) return empty(...whenEmpty);
    const rows = requests.map((request) => {
      const isOpen = request.id === opened?.id;
      const opener = { "data-decision": request.id, "aria-expanded": isOpen };
      return h("div.request", { "data-key": request.id },
        row(isOpen ? opened : request, opener),
        isOpen && breakdown(opened, this.#kind));
    });
    return [columns && h("div.line.columns", null, columns.map((name) => h("span", null, name))), ...rows];
  }
}

const hasEnded = (request) => request.duration_s != null;
