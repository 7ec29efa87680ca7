// Builds and updates elements. Strings only ever become text nodes or attribute values, never markup.

import { NONE } from "./format.js";

const SVG_TAGS = new Set(["svg", "path", "line"]);

export const byId = (id) => document.getElementById(id);

export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name === "style") node.style.cssText = value; // the page's policy forbids the attribute
    else if (value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false && child !== ""));
  return node;
}

// Changes the children in place, so that focus, selections and clicks survive a refresh.
// A child with a `data-key` stays the same element wherever it moves, and never becomes another.
export function patch(parent, wanted) {
  const wantedKeys = new Set(wanted.map(keyOf));
  const keyed = new Map();
  for (const child of [...parent.children].filter((each) => keyOf(each) != null)) {
    if (wantedKeys.has(keyOf(child))) keyed.set(keyOf(child), child);
    else child.remove();
  }
  wanted.forEach((next, index) => {
    const current = parent.childNodes[index] ?? null;
    const fits = current?.nodeName === next.nodeName && keyOf(current) === keyOf(next);
    const reused = fits ? current : keyed.get(keyOf(next));
    keyed.delete(keyOf(next));
    if (reused) update(reused, next);
    if (!fits) parent.insertBefore(reused ?? next, current);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

const keyOf = (node) => node.dataset?.key;

function update(current, next) {
  if (current.isEqualNode(next)) return;
  if (current.nodeType === Node.TEXT_NODE) {
    current.data = next.data;
  } else {
    copyAttributes(current, next);
    patch(current, [...next.childNodes]);
  }
}

function copyAttributes(current, next) {
  for (const name of current.getAttributeNames()) {
    if (!next.hasAttribute(name)) current.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    if (current.getAttribute(name) === value) continue;
    if (name === "style") current.style.cssText = value;
    else current.setAttribute(name, value);
  }
}

export const segment = (share, tone) =>
  h("i", { "data-tone": tone, style: `width: ${(100 * Math.min(share, 1)).toFixed(1)}%` });

export const bar = (share, tone) => h("span.bar", null, segment(share, tone));

export const pill = (text, tone, title) => h("span.pill", { "data-tone": tone, title }, text);

// In a narrow column, the name of the model's publisher would hide the model's own.
export const modelName = (name) => h("span.one-line", { title: name }, name?.split("/").at(-1) ?? NONE);

export const empty = (title, ...hint) =>
  h("div.empty", null, h("strong", null, title), h("p", null, ...hint));

export const headings = (...names) =>
  h("thead", null, h("tr", null, names.map((name) => h("th", null, name))));

// Takes pairs of a name and a value, and leaves out those with no value.
export function facts(pairs) {
  const known = pairs.filter(([, value]) => value);
  return h("dl", null,
    known.map(([name, value]) => h("div", null, h("dt", null, name), h("dd", null, value))));
}

// Elements come and go, so their container listens. `handle` gets the data attributes and their element.
// A double click counts once, since its second half would undo the first or land on something else.
export function onClick(container, attribute, handle) {
  container.addEventListener("click", ({ target, detail: clicksInARow }) => {
    const clicked = target.closest(`[${attribute}]`);
    if (clicked && clicksInARow <= 1) handle(clicked.dataset, clicked);
  });
}

// Holding Enter would press a button again and again, and Drain turns into Restore.
export function ignoreHeldKeys() {
  document.addEventListener("keydown", (event) => {
    if (event.repeat && event.key === "Enter") event.preventDefault();
  });
}

export function onSubmit(form, handle) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    handle();
  });
}
