// What is wrong, worst first, with the endpoints that it concerns.
//
// The card stands beside the endpoints or has a fixed height, so that a new problem does not move them.

import { h, onClick, patch } from "./dom.js";
import { revealButton } from "./endpoints.js";
import { count } from "./format.js";

const TONES = { fault: "bad", warning: "warn", note: "info" };
const NAMES_SHOWN = 3;

export class Problems {
  #element;
  #problems = [];
  #showsAll = false;

  constructor(element) {
    this.#element = element;
    onClick(element, "data-more", () => {
      this.#showsAll = !this.#showsAll;
      this.#render();
    });
  }

  update(problems) {
    this.#problems = problems;
    this.#render();
  }

  #render() {
    const problems = this.#problems;
    const showsAll = this.#showsAll;
    this.#element.classList.toggle("whole", showsAll);
    patch(this.#element, [
      h("div.heading", null,
        h("h2", null, "Problems"),
        h("span.muted", null, problems.length > 0 && count(problems.length)),
        (problems.length > 0 || showsAll) && h("button.end", { "data-more": "", "aria-expanded": showsAll },
          showsAll ? "Show less" : "Show all")),
      problems.length
        ? h("ul", null, problems.map((problem) => entry(problem, showsAll ? Infinity : NAMES_SHOWN)))
        : h("p.none", null, "None."),
    ]);
  }
}

function entry({ severity, text, pool, endpoints }, namesShown) {
  const unnamed = endpoints.length - namesShown;
  return h("li", { "data-tone": TONES[severity] },
    endpoints.slice(0, namesShown).map((name) => revealButton({ pool, name })),
    unnamed > 0 && h("span.muted", null, `and ${count(unnamed)} more`),
    h("span", null, text));
}
