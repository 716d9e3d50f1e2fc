// One job at a time, followed live. Browsers allow too few connections to follow them all.

import { asCurl, call, events, fileOf, jobPath, pause, report, suffixOf } from "./api.js";
import * as clips from "./clips.js";
import { $, html, keep, say, seconds } from "./dom.js";

const RETRY_MS = 1000;

let job = null;
let previews = new Map();
let drawn = () => {};
let following = new AbortController();

export const shownId = () => job?.id;

export const onReuse = (listener) => ($("#reuse").onclick = () => listener(job));

/** The listener gets the job whenever it is drawn. */
export const onDraw = (listener) => (drawn = listener);

export const isOver = ({ status }) => !["queued", "running"].includes(status);

/** "image", "video" or "sound". */
export const kindOf = (output) => output.content_type.split("/")[0].replace("audio", "sound");

/** The console notes them with its jobs. Of another client's, the settings tell what they can. */
export function picturesOf({ settings, metadata }) {
  const noted = [metadata?.pictures].flat();
  const has = { image: "strength" in settings || settings.keep_unmasked, mask_image: settings.keep_unmasked, control_image: settings.controlnet, ip_adapter_image: settings.ip_adapter };
  return [...Object.keys(has), ...Object.keys(clips.inputs)].filter((field) => has[field] || noted.includes(field));
}

/** Events come only when a job's place changes, and its wait shrinks in between. */
export function refreshWait(jobs) {
  const now = jobs.find(({ id }) => id === job?.id);
  if (job?.status !== "queued" || now?.status !== "queued") return;
  job = { ...job, estimated_wait: now.estimated_wait };
  draw();
}

export function show(chosen, { reveal = false } = {}) {
  following.abort();
  [job, previews, following] = [chosen, new Map(), new AbortController()];
  $("#command").hidden = true;
  report($("#viewer-error"), null);
  say($("#curl"), "Copy as curl");
  draw();
  if (reveal) $("#viewer").scrollIntoView({ block: "nearest" });
  follow(following.signal);
}

async function follow(signal) {
  while (!signal.aborted && !isOver(job)) {
    try {
      for await (const [name, data] of events(job.id, signal)) {
        if (signal.aborted) return;
        // After a restart, a job that was running waits again, and starts from its seed.
        if (name === "queued") [job, previews] = [{ ...job, ...data, status: "queued" }, new Map()];
        else if (name === "progress") job = { ...job, status: "running", progress: data };
        else if (name === "preview") previews.set(data.sample, data);
        else if (name !== "error") job = data;
        draw();
      }
    } catch (error) {
      if (error.code === "not_found" && !signal.aborted) {
        job = { ...job, status: "failed", error };
        draw();
      }
    }
    if (!signal.aborted && !isOver(job)) {
      [job, previews] = [{ ...job, status: "queued", position: null }, new Map()];
      draw();
    }
    await pause(RETRY_MS);
  }
}

function state() {
  const { status, position, estimated_wait: wait, progress, outputs, timings } = job;
  if (status === "queued") {
    if (!position) return "Waiting";
    return `Number ${position} in the queue${wait ? `, about ${Math.ceil(wait)} s to wait` : ""}`;
  }
  if (status === "running") return `Step ${progress.step} of ${progress.steps ?? "?"}`;
  if (status !== "succeeded") return status === "failed" ? "Failed" : "Cancelled";
  const [{ width, height, duration, seed }] = outputs;
  const facts = [width && `${width} × ${height}`, duration && `${seconds(duration)} long`].filter(Boolean);
  return [`Done in ${seconds(timings.total)}`, ...facts, `seed ${seed}`, ...job.warnings].join(" · ");
}

/** A job for a model that takes no prompt is known by its class, or else by its seed. */
export const captionOf = ({ settings }) =>
  settings.prompt || (settings.class_label === undefined ? `seed ${settings.seed}` : `class ${settings.class_label}`);

function draw() {
  const over = isOver(job), bar = $("#viewer progress");
  if (over) {
    keep($("#outputs"), job.outputs, fileOf, (output) =>
      kindOf(output) === "video" ? html("video", { src: fileOf(output), controls: "", loop: "", playsinline: "" })
        : kindOf(output) === "sound" ? html("audio", { src: fileOf(output), controls: "" })
        : html("img", { src: fileOf(output), alt: `Output with seed ${output.seed}` }));
  } else {
    const latest = [...previews.values()].sort((a, b) => a.sample - b.sample);
    keep($("#outputs"), latest, (preview) => `${job.id} ${preview.sample} ${preview.index}`, (preview) =>
      html("img", { src: `data:${preview.content_type};base64,${preview.b64_json}`, alt: "Preview" }));
  }
  keep($("#downloads"), job.outputs, fileOf, (output) => {
    const name = `${output.seed}.${suffixOf(output.content_type)}`;
    return html("a", { href: fileOf(output), download: name }, job.outputs.length > 1 ? `Download ${name}` : "Download");
  });
  bar.hidden = $("#cancel").hidden = over;
  $("#reuse").hidden = $("#curl").hidden = false;
  if (job.status === "running" && job.progress.steps) bar.value = job.progress.step / job.progress.steps;
  else bar.removeAttribute("value");
  say($("#viewer-prompt"), captionOf(job));
  $("#viewer-state").ariaLive = job.status === "running" ? "off" : "polite";
  say($("#viewer-state"), state());
  if (over) report($("#viewer-error"), null, job.error?.message);
  drawn(job);
}

$("#cancel").onclick = () =>
  call(`${jobPath(job.id)}/cancel`, { method: "POST" }).catch((error) => report($("#viewer-error"), error));

$("#curl").onclick = async () => {
  const asked = picturesOf(job).map((field) => [field, `YOUR ${field.endsWith("image") ? "PICTURE" : "FILE"} AS BASE64`]);
  const format = job.settings.output_format ?? (job.settings.num_frames > 1 ? "mp4" : job.settings.duration ? "wav" : "png");
  const types = { mp4: "video/mp4", wav: "audio/wav", flac: "audio/flac", mp3: "audio/mpeg" };
  const type = job.outputs[0]?.content_type ?? types[format] ?? `image/${format}`;
  const command = asCurl({ ...job.settings, ...Object.fromEntries(asked) }, type);
  say($("#command"), command);
  $("#command").hidden = false;
  try {
    await navigator.clipboard.writeText(command);
    say($("#curl"), "Copied");
  } catch {
    // Browsers keep the clipboard from pages that come over plain HTTP.
    getSelection().selectAllChildren($("#command"));
  }
};
