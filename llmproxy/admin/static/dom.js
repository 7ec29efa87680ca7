// Builds and updates elements. Strings only ever become text nodes or attribute values, never markup.

const SVG_TAGS = new Set(["svg", "path", "line"]);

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
  node.append(...children.flat().filter((child) => child != null && child !== false && child !== ""));
  return node;
}

// Changes the children in place, so that focus, selections and clicks survive a refresh.
export function patch(parent, wanted) {
  wanted.forEach((next, index) => {
    const current = parent.childNodes[index];
    if (!current) parent.append(next);
    else if (current.nodeName !== next.nodeName || current.dataset?.key !== next.dataset?.key) {
      current.replaceWith(next);
    } else if (current.nodeType === Node.TEXT_NODE) {
      if (current.data !== next.data) current.data = next.data;
    } else {
      copyAttributes(current, next);
      patch(current, [...next.childNodes]);
    }
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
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

export const bar = (share, tone) =>
  h("span.bar", null, h("i", { "data-tone": tone, style: `width: ${(100 * Math.min(share, 1)).toFixed(1)}%` }));

export const pill = (text, tone, title) => h("span.pill", { "data-tone": tone, title }, text);

export const empty = (title, ...hint) => h("div.empty", null, h("strong", null, title), h("p", null, ...hint));

export const headings = (...names) => h("thead", null, h("tr", null, names.map((name) => h("th", null, name))));
