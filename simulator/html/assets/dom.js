// Builds elements. A string only ever becomes a text node, so nothing that a user wrote is parsed as markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    // The page's policy forbids style attributes, but not this.
    else if (name === "style") Object.assign(element.style, value);
    else if (value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const card = (...children) => h("div", { class: "card" }, children);
const columns = (...children) => h("div", { class: "columns" }, children);
const note = (...children) => h("p", { class: "note" }, children);
const empty = (text) => h("p", { class: "empty" }, text);

// A figure, and a bar for its share from 0 to 1.
const meter = (text, share) => [
  text,
  h("span", { class: "meter" }, h("span", { style: { width: `${100 * Math.min(1, share || 0)}%` } })),
];

// The first few items, and the rest on request.
function shortList(items, shown, show = (item) => item) {
  const list = (some) =>
    h(
      "ul",
      { class: "lines" },
      some.map((item) => h("li", {}, show(item))),
    );
  if (items.length <= shown + 1) return list(items);
  const rest = items.slice(shown);
  const more = h("details", {}, h("summary", {}, `${count(rest.length)} more`));
  more.addEventListener("toggle", () => more.append(list(rest)), { once: true });
  return [list(items.slice(0, shown)), more];
}

// Calls `draw` with the element's width, once it has one and whenever that changes.
function onWidth(element, draw) {
  let known = 0;
  new ResizeObserver(([entry]) => {
    const width = Math.floor(entry.contentRect.width);
    // In the next frame, as drawing changes the height of what is observed.
    if (width && width !== known) requestAnimationFrame(() => draw(width));
    known = width;
  }).observe(element);
}

const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const largest = (values) => values.reduce((most, value) => Math.max(most, value), 0);
const sum = (values) => values.reduce((total, value) => total + value, 0);

// The place of the last of the sorted values that is at most `value`, or -1.
function lastUpTo(sorted, value) {
  let low = 0,
    high = sorted.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] <= value) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}
