// The request form. It shows the fields that the model takes with the pictures that are given.

import { call } from "./api.js";
import { $, flag, offer, say } from "./dom.js";
import * as pictures from "./pictures.js";
import { onReuse, show } from "./viewer.js";

const PREVIEWS = 6;
const CHOICES = { scheduler: "schedulers", lora: "loras", controlnet: "controlnets" };

const form = $("#form");
const settings = [...$("#settings").querySelectorAll("[name]")];
let accepts = null;
let states = "";
/** Reused settings that the form has no field for. */
let extras = {};

export async function refreshForm(status) {
  const now = JSON.stringify(status.models.map((model) => [model.name, model.state]));
  if (now === states) return;
  offer(form.model, (await call("v1/models")).data.map((model) => model.id));
  await loadModel();
  states = now;
}

async function loadModel() {
  const name = form.model.value;
  const model = name && (await call(`v1/models/${encodeURIComponent(name)}`));
  if (name !== form.model.value) return;
  accepts = model?.accepts;
  for (const [field, list] of Object.entries(CHOICES)) offer(form[field], ["", ...(accepts?.[list] ?? [])]);
  form.scheduler.options[0].text = "the model's own";
  form.prompt.placeholder = name === "demo" ? "a red circle on a blue background" : "";
  arrange();
}

function arrange() {
  const tasks = Object.values(accepts?.tasks ?? {});
  pictures.allow(new Set(tasks.flatMap((task) => task.pictures)));
  const given = String(pictures.given());
  const task = tasks.find((task) => String(task.pictures) === given) ?? tasks[0];
  const shown = new Set([...(task?.fields ?? []), "seed", "n"]);
  if (accepts?.video) shown.add("fps");
  for (const field of ["scheduler", "lora"]) if (accepts?.[CHOICES[field]].length) shown.add(field);
  form.prompt.disabled = form.prompt.parentElement.hidden = task?.fields.includes("prompt") === false;
  for (const input of settings) {
    input.disabled = input.parentElement.hidden = !shown.has(input.name);
    if (task?.fields.includes(input.name)) input.placeholder = task.defaults[input.name] ?? "default";
  }
  form.class_label.required = task?.defaults.class_label === undefined;
  form.class_label.placeholder = task?.defaults.class_label ?? "";
  $("#extras").hidden = !Object.keys(extras).length;
  say($("#extras span"), `Also sent: ${JSON.stringify(extras)}`);
}

/** As the form would hold it, or undefined if it cannot. */
function plain(name, value) {
  if (!(name in CHOICES)) return value;
  const [only, ...others] = [value].flat();
  const offered = accepts?.[CHOICES[name]].includes(only.name);
  return offered && !others.length && Object.keys(only).length === 1 ? only.name : undefined;
}

async function reuse({ model, prompt = "", ...rest }) {
  if ([...form.model.options].some((option) => option.value === model)) form.model.value = model;
  form.prompt.value = prompt;
  await loadModel();
  extras = { ...rest };
  for (const input of settings) {
    const value = input.name in rest ? plain(input.name, rest[input.name]) : "";
    input.value = value ?? "";
    if (value !== undefined) delete extras[input.name];
  }
  arrange();
  form.prompt.focus();
}

async function request() {
  const fields = { ...extras, model: form.model.value || undefined };
  if (!form.prompt.disabled) fields.prompt = form.prompt.value;
  for (const input of settings.filter((input) => !input.disabled && input.value !== "")) {
    fields[input.name] = input.type === "number" ? input.valueAsNumber : input.value;
  }
  if (accepts?.previews) fields.previews = PREVIEWS;
  // The server does not keep pictures, and a command that repeats the job must ask for them.
  if (pictures.given().length) fields.metadata = { pictures: pictures.given() };
  return { ...fields, ...(await pictures.read()) };
}

function complain(error) {
  say($("#refusal"), error?.message ?? "");
  for (const input of form.elements) flag(input, "aria-invalid", input.name && input.name === error?.param);
  $("[aria-invalid]", form)?.focus();
}

form.onsubmit = async (event) => {
  event.preventDefault();
  complain(null);
  try {
    show(await call("jobs", { method: "POST", body: await request() }), { reveal: true });
  } catch (error) {
    complain(error);
  }
};
form.prompt.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
};
form.model.onchange = () => loadModel().catch(complain);
$("#extras button").onclick = () => {
  extras = {};
  arrange();
};
pictures.onChange(arrange);
onReuse((fields) => reuse(fields).catch(complain));
arrange();
