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
  #controls = () => null;
  #latest = [];
  #now = 0; // This and `#listedAt` are by the proxy's clock.
  #listed = [];
  #listedAt = 0;
  #aimingUntil = 0;
  #opened = null; // This is the whole record, which a search may have found outside the list.
  #openedKey = null; // It names the row under which that is shown.

  // `kind` has the list's `title`, its `whenEmpty` texts, its `columns`, and the functions `row` and `keyOf`.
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
    onClick(element, "data-decision", ({ decision: id, ref }, button) => {
      const { key } = button.parentNode.dataset;
      if (this.#opened && key === this.#openedKey) this.#close();
      else this.open(id, ref, key).catch(notifyError);
    });
  }

  // `controls` gives what stands beside the title.
  update(requests, now, controls = this.#controls) {
    this.#controls = controls;
    this.#latest = requests;
    this.#now = now;
    this.#render();
    if (this.#opened && !hasEnded(this.#opened) && !this.#opened.is_stale) this.#followOpened();
  }

  // Ends any pause, so that the next update is shown at once.
  restart(kind) {
    this.#kind = kind;
    this.#opened = null;
    this.#aimingUntil = 0;
  }

  // Several requests may have one id. Without a `ref`, this opens the latest of them.
  async open(id, ref, key) {
    this.#opened = await getDecision(id, ref);
    this.#openedKey = key ?? this.#opened.ref;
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
    this.restart(this.#kind);
    this.#render();
    // The button that had the focus is gone.
    const list = this.#element.querySelector(".list");
    list.focus({ preventScroll: true });
    list.scrollTop = 0;
  }

  async #followOpened() {
    const opened = this.#opened;
    // The proxy forgets a request that has ended, once enough others have come.
    const latest = await getDecision(opened.id, opened.ref)
      .catch((error) => ({ ...opened, is_stale: error.status === 404 }));
    if (this.#opened !== opened) return;
    this.#opened = latest;
    this.#render();
  }

  #render() {
    const isPaused = this.#opened != null || performance.now() < this.#aimingUntil;
    if (isPaused) {
      const { keyOf } = this.#kind;
      const latest = new Map(this.#latest.map((request) => [keyOf(request), request]));
      this.#listed = this.#listed.map((each) => latest.get(keyOf(each)) ?? { ...each, is_stale: true });
    } else {
      this.#listed = this.#latest;
      this.#listedAt = this.#now;
    }
    const pause = [
      pill(`Paused for ${age(this.#now - this.#listedAt)}`, "warn"),
      h("button.end", { "data-resume": "" }, "Resume"),
    ];
    patch(this.#element, [
      h("div.heading", null,
        h("h2", null, this.#kind.title),
        h("span.controls", null, this.#controls()),
        isPaused && pause),
      h("div.list", { tabindex: -1 }, this.#rows()),
    ]);
  }

  #rows() {
    const { whenEmpty, columns, row, keyOf } = this.#kind;
    const opened = this.#opened;
    const requests = new Map(this.#listed.map((request) => [keyOf(request), request]));
    const found = opened && !requests.has(this.#openedKey) ? [[this.#openedKey, opened]] : [];
    if (!requests.size && !opened) return empty(...whenEmpty);
    const rows = [...found, ...requests].map(([key, listed]) => {
      const isOpen = opened != null && key === this.#openedKey;
      const request = isOpen ? { ...listed, is_stale: false, ...opened } : listed;
      const opener = { "data-decision": request.id, "data-ref": request.ref, "aria-expanded": isOpen };
      return h("div.request", { "data-key": key }, row(request, opener), isOpen && breakdown(opened, this.#kind));
    });
    return [columns && h("div.line.columns", null, columns.map((name) => h("span", null, name))), ...rows];
  }
}

const hasEnded = (request) => request.duration_s != null;
