// Going on from a finished picture: "Upscale", "Vary" and "Edit this".

import { call, fileOf, report } from "./api.js";
import { $, offer } from "./dom.js";
import { kindOf, onDraw, show } from "./viewer.js";

const STRENGTH = { upscale: 0.35, vary: 0.6 };
const ALWAYS_KEPT = ["model", "prompt_syntax", "lora", "scheduler", "flow_shift"];
/** These belong to the picture that was made, and not to the next one. */
const NEVER_KEPT = ["width", "height", "strength", "keep_unmasked", "controlnet", "ip_adapter"];

let job = null;
/** The model's task of image to image, if it has one that makes pictures. */
let task = null;
let edit = () => {};

export const onEdit = (listener) => (edit = listener);

onDraw(async (drawn) => {
  if (drawn.id === job?.id && drawn.status === job.status) return;
  job = drawn;
  $("#follow-ups").hidden = true;
  if (job.status !== "succeeded" || kindOf(job.outputs[0]) !== "image") return;
  const model = await call(`v1/models/${encodeURIComponent(job.model)}`).catch(() => null);
  if (job !== drawn) return;
  task = model?.accepts?.video ? null : model?.accepts?.tasks.image;
  $("#follow-ups").hidden = !task;
  // A model that edits by instruction has no strength, and would not keep the picture.
  $("#upscale").hidden = $("#vary").hidden = !task?.fields.includes("strength");
  offer($("#which-output"), job.outputs.map((output) => `seed ${output.seed}`));
  $("#which-output").parentElement.hidden = job.outputs.length < 2;
});

function kept() {
  const names = [...ALWAYS_KEPT, ...task.fields].filter((name) => name in job.settings && !NEVER_KEPT.includes(name));
  return Object.fromEntries(names.map((name) => [name, job.settings[name]]));
}

function submit(least, fields) {
  const settings = kept(), steps = settings.num_inference_steps ?? task.defaults.num_inference_steps ?? 50;
  const image = { job: job.id, output: $("#which-output").selectedIndex };
  // With few steps, the usual strength could leave none to take.
  const strength = Math.min(Math.max(least, 1.001 / steps), 1);
  const body = { ...settings, image, strength, metadata: { pictures: ["image"] }, ...fields };
  return call("jobs", { method: "POST", body }).then((made) => show(made, { reveal: true }));
}

function act(id, action) {
  $(id).onclick = async () => {
    $(id).disabled = true;
    await action(job.outputs[$("#which-output").selectedIndex]).catch((error) => report($("#viewer-error"), error));
    $(id).disabled = false;
  };
}

act("#upscale", ({ seed }) => submit(STRENGTH.upscale, { upscale: 2, seed }));
act("#vary", () => submit(STRENGTH.vary, { upscale: 1 }));
act("#edit", async (output) => {
  const answer = await fetch(fileOf(output));
  if (!answer.ok) throw new Error("This output has been deleted.");
  const name = `${output.seed}.${output.content_type.split("/")[1]}`;
  await edit(kept(), new File([await answer.blob()], name, { type: output.content_type }));
});
