// What goes with a chosen adapter: its strengths, and a union ControlNet's mode.

import { $, say } from "./dom.js";

const details = [...document.querySelectorAll("#settings [data-of]")];
const of = (field) => details.filter((input) => input.dataset.of === field);

export function arrange(accepts) {
  for (const input of details) {
    const select = input.form[input.dataset.of], modes = accepts?.control_modes[select.value];
    const isMode = input.dataset.key === "mode";
    input.disabled = input.parentElement.hidden = select.disabled || !select.value || (isMode && !modes);
    if (isMode && modes) input.max = modes - 1;
  }
  $("#embeddings").hidden = !accepts?.embeddings.length;
  say($("#embeddings"), `These words of a prompt are embeddings: ${accepts?.embeddings.join(", ")}`);
}

export function clear() {
  for (const input of details) input.value = "";
}

/** Takes in a stored choice, unless it has something that the form has no field for. */
export function fill(field, { name, ...rest }) {
  const inputs = Object.keys(rest).map((key) => of(field).find((input) => input.dataset.key === key));
  if (!inputs.every(Boolean)) return false;
  for (const input of inputs) input.value = rest[input.dataset.key];
  return true;
}

/** The field's value: a name, or an object if any of its details is given. */
export function chosen(field) {
  const given = of(field.name).filter((input) => !input.disabled && input.value !== "");
  const entries = given.map((input) => [input.dataset.key, input.valueAsNumber]);
  return entries.length ? { name: field.value, ...Object.fromEntries(entries) } : field.value;
}
