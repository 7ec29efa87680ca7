// What is wrong, worst first, with the endpoints that it concerns.

import { h, onClick, patch } from "./dom.js";
import { revealButton } from "./endpoints.js";
import { count } from "./format.js";

// These keep the charts on the first screen, however much is wrong.
const PROBLEMS_SHOWN = 4;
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
    const hasManyNames = problems.some((problem) => problem.endpoints.length > NAMES_SHOWN);
    const isLong = problems.length > PROBLEMS_SHOWN || hasManyNames;
    const shown = showsAll ? problems : problems.slice(0, PROBLEMS_SHOWN);
    this.#element.hidden = !problems.length;
    patch(this.#element, [
      h("div.heading", null,
        h("h2", null, "Problems"),
        h("span.muted", null, shown.length < problems.length && `${shown.length} of `,
          count(problems.length)),
        isLong && h("button.end", { "data-more": "", "aria-expanded": showsAll },
          showsAll ? "Show less" : "Show all")),
      h("ul", null, shown.map((problem) => entry(problem, showsAll ? Infinity : NAMES_SHOWN))),
    ]);
  }
}

function entry({ tone, text, endpoints }, namesShown) {
  const unnamed = endpoints.length - namesShown;
  return h("li", { "data-tone": tone },
    endpoints.slice(0, namesShown).map(revealButton),
    unnamed > 0 && h("span.muted", null, `and ${count(unnamed)} more`),
    h("span", null, text));
}
