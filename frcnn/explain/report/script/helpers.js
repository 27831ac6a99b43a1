// Small helpers for making elements, formatting numbers, and remembering values in the browser.
// Users' text is only ever inserted with `textContent`, so that it cannot be read as HTML.

const byId = (id) => document.getElementById(id);
const findAll = (selector, parent = document) => [...parent.querySelectorAll(selector)];

function addElement(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function addSvgElement(parent, tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const percent = (part, whole) => (whole ? `${((100 * part) / whole).toFixed(1)}%` : "-");
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** Return a label's class, or a detection's class and score. */
function nameOf({ label, score }) {
  return score === undefined ? data.classes[label] : `${data.classes[label]} ${score.toFixed(3)}`;
}

/** Return whether the menu `id` is set to "all" or to one of the values. */
function isChosen(id, ...values) {
  const chosen = byId(id).value;
  return chosen === "" || values.map(String).includes(chosen);
}

/** Return the object that `remember` stored. `storage` is "localStorage" or "sessionStorage". */
function recall(storage, key) {
  try {
    return JSON.parse(window[storage].getItem(key)) ?? {};
  } catch {
    return {};
  }
}

/** Store an object in the browser, and return whether the browser's settings allowed it. */
function remember(storage, key, value) {
  try {
    window[storage].setItem(key, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}
