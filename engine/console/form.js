// The request form. It shows the fields that the model takes with the pictures that are given.

import { call, pause, report } from "./api.js";
import * as adapters from "./adapters.js";
import { $, flag, offer, say } from "./dom.js";
import { onEdit } from "./follow_ups.js";
import * as pictures from "./pictures.js";
import { onReuse, picturesOf, show } from "./viewer.js";

const PREVIEWS = 6;
/** A second click within this time is part of a double one. */
const DOUBLE_CLICK_MS = 600;
const PICTURES = {
  image: "an image", mask_image: "a mask", control_image: "a control image", ip_adapter_image: "a style image",
  last_image: "a last image", video: "a video", mask_video: "a mask video", control_video: "a control video",
  face_video: "a face video", audio: "a sound", reference_audio: "a reference sound",
};
const CHOICES = { scheduler: "schedulers", lora: "loras", controlnet: "controlnets", ip_adapter: "ip_adapters" };

const form = $("#form");
const settings = [...$("#settings").querySelectorAll("[name]")];
let accepts = null;
let states = "";
/** Reused settings that the form has no field for. */
let extras = {};
/** The pictures that reused settings came with. */
let wanted = [];
/** For each job that was made here, the version of the pictures that it got. */
const sentWith = new Map();
let task = null;
let lastSent = null;

export async function refreshForm(status) {
  const now = JSON.stringify(status.models.map((model) => [model.name, model.state]));
  if (now === states) return;
  offer(form.model, (await call("v1/models")).data.map((model) => model.id));
  choose(sessionStorage.getItem("model"));
  await loadModel();
  states = now;
}

function choose(model) {
  if ([...form.model.options].some((option) => option.value === model)) form.model.value = model;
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
  pictures.allow(new Set([...tasks.flatMap((task) => task.pictures), ...(form.ip_adapter.value ? ["ip_adapter_image"] : [])]));
  const given = String(pictures.given().filter((field) => field !== "ip_adapter_image"));
  task = tasks.find((task) => String(task.pictures) === given) ?? tasks[0];
  const shown = new Set([...(task?.fields ?? []), "seed", "n"]);
  if (shown.has("prompt")) shown.add("prompt_syntax");
  for (const field of ["scheduler", "lora"]) if (accepts?.[CHOICES[field]].length) shown.add(field);
  form.prompt.disabled = form.prompt.parentElement.hidden = task?.fields.includes("prompt") === false;
  for (const input of settings) {
    input.disabled = input.parentElement.hidden = !shown.has(input.name);
    if (task?.fields.includes(input.name)) input.placeholder = task.defaults[input.name] ?? "default";
  }
  adapters.arrange(accepts);
  for (const [side, length] of Object.entries(fitted())) form[side].placeholder = length;
  const missing = wanted.filter((field) => !pictures.given().includes(field));
  $("#wanted").hidden = !missing.length;
  say($("#wanted span"), `These settings came with ${missing.map((field) => PICTURES[field]).join(" and ")}, which the server does not keep.`);
  form.class_label.required = task?.defaults.class_label === undefined;
  form.class_label.placeholder = task?.defaults.class_label ?? "";
  $("#extras").hidden = !Object.keys(extras).length;
  say($("#extras span"), `Also sent: ${JSON.stringify(extras)}`);
}

/** The sides that are left empty, so that the image keeps its proportions at the model's usual area. */
function fitted() {
  const ratio = pictures.proportions(), usual = task?.defaults ?? {};
  if (!ratio || form.width.disabled || task?.pictures.some((field) => field.endsWith("video"))) return {};
  const even = (length) => Math.max(2 * Math.round(length / 2), 2);
  const [width, height] = [form.width.valueAsNumber, form.height.valueAsNumber];
  if (width) return height ? {} : { height: even(width / ratio) };
  if (height) return { width: even(height * ratio) };
  const area = usual.width * usual.height;
  return area ? { width: even(Math.sqrt(area * ratio)), height: even(Math.sqrt(area / ratio)) } : {};
}

/** As the form would hold it, or undefined if it cannot. */
function plain(name, value) {
  if (name === "prompt_syntax") return value === "plain" ? "" : value;
  if (!(name in CHOICES)) return value;
  const [only, ...others] = [value].flat();
  const offered = accepts?.[CHOICES[name]].includes(only.name);
  return offered && !others.length && adapters.fill(name, only) ? only.name : undefined;
}

/** With a `file`, that is the picture to start from, and the settings need no other. */
async function reuse(job, file = null) {
  const { model, prompt = "", keep_unmasked: keep = false, ...rest } = job.settings;
  choose(model);
  sessionStorage.setItem("model", form.model.value);
  complain(null);
  if (file || sentWith.get(job.id) !== pictures.version) pictures.clear();
  if (file) pictures.startFrom(file);
  wanted = file ? [] : picturesOf(job);
  if (wanted.includes("mask_image")) $("#keep-unmasked").checked = keep;
  form.prompt.value = prompt;
  await loadModel();
  extras = { ...rest };
  adapters.clear();
  for (const input of settings) {
    const value = input.name in rest ? plain(input.name, rest[input.name]) : "";
    input.value = value ?? "";
    if (value !== undefined) delete extras[input.name];
  }
  arrange();
  form.prompt.focus();
}

async function request() {
  const fields = { ...extras, ...fitted(), model: form.model.value || undefined };
  if (!form.prompt.disabled) fields.prompt = form.prompt.value;
  for (const input of settings.filter((input) => !input.disabled && input.value !== "")) {
    fields[input.name] = input.type === "number" ? input.valueAsNumber : adapters.chosen(input);
  }
  if (pictures.given().includes("mask_image")) fields.keep_unmasked = $("#keep-unmasked").checked;
  if (accepts?.previews && (accepts.video || !accepts.sound)) fields.previews = PREVIEWS;
  // The server does not keep pictures, and a command that repeats the job must ask for them.
  if (pictures.given().length) fields.metadata = { pictures: pictures.given() };
  return { ...fields, ...(await pictures.read()) };
}

/** Beside the field at fault, and by its label instead of the API's name and the server's flags. */
function complain(error) {
  const param = error?.param === "size" ? "width" : error?.param, notice = $("#refusal");
  const input = param && (pictures.inputOf(param) ?? form.elements.namedItem(param));
  const label = input?.checkVisibility() ? input.closest("label") : null;
  const words = label && `${label.firstChild.textContent.trim()}: ${error.message.replace(`${error.param}: `, "")}`;
  report(notice, error, words?.replace(/ \(--[\w-]+\)/, "").replace(/: (string|input) should /, ": should ") || undefined);
  for (const other of form.elements) flag(other, "aria-invalid", other === input);
  if (label) label.after(notice);
  else $("#generate").before(notice);
  if (label) input.focus({ preventScroll: true });
  if (error) notice.scrollIntoView({ block: "nearest" });
}

async function submit() {
  const missing = wanted.find((field) => !pictures.given().includes(field));
  if (missing) throw { param: missing, message: `these settings need ${PICTURES[missing]}; give it again, or press “Do without”` };
  const { version } = pictures;
  const job = await call("jobs", { method: "POST", body: await request() });
  sentWith.set(job.id, version);
  wanted = [];
  show(job, { reveal: true });
}

form.onsubmit = async (event) => {
  event.preventDefault();
  const sent = JSON.stringify([[...new FormData(form)], pictures.version]);
  if (sent === lastSent) return;
  lastSent = sent;
  const doubleClickIsOver = pause(DOUBLE_CLICK_MS);
  complain(null);
  await submit().then(() => doubleClickIsOver, complain);
  if (lastSent === sent) lastSent = null;
};

form.prompt.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
};
form.model.onchange = () => {
  sessionStorage.setItem("model", form.model.value);
  loadModel().catch(complain);
};
form.width.oninput = form.height.oninput = arrange;
form.lora.onchange = form.controlnet.onchange = form.ip_adapter.onchange = arrange;
$("#wanted button").onclick = () => {
  wanted = [];
  complain(null);
  arrange();
};
$("#extras button").onclick = () => {
  extras = {};
  arrange();
};
pictures.onChange(arrange);
onEdit((settings, file) => reuse({ settings }, file).catch(complain));
onReuse((job) => reuse(job).catch(complain));
arrange();
