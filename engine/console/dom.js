// Every text reaches the page as a text node or an attribute, so none is ever read as HTML.

export const $ = (selector, within = document) => within.querySelector(selector);

const fill = (element, attributes, children) => {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
};

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const fromTemplate = (id) => $(id).content.firstElementChild.cloneNode(true);

/** Leaves equal text alone, which a screen reader would otherwise announce again. */
export function say(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function flag(element, name, on) {
  if (on) element.setAttribute(name, "true");
  else element.removeAttribute(name);
}

/** Gives `parent` a child for each item. Those that stay keep their focus and what was typed. */
export function keep(parent, items, keyOf, make, update = () => {}) {
  const keys = items.map((item) => String(keyOf(item)));
  for (const child of [...parent.children]) if (!keys.includes(child.dataset.key)) child.remove();
  const known = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  items.forEach((item, index) => {
    const child = known.get(keys[index]) ?? make(item);
    child.dataset.key = keys[index];
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
    update(child, item);
  });
}

export const offer = (select, names) =>
  keep(select, names, (name) => name, (name) => html("option", { value: name }, name || "none"));

export const seconds = (value) => `${value < 10 ? value.toFixed(2) : Math.round(value)} s`;
