// The key's jobs, newest first.

import { call, fileOf } from "./api.js";
import { $, flag, html, keep, seconds } from "./dom.js";
import { captionOf, isOver, kindOf, refreshWait, show, shownId } from "./viewer.js";

const PAGE = 24;
const MOST = 1000;

let limit = PAGE;

export async function refreshGallery() {
  const { data: jobs, has_more: more } = await call(`jobs?limit=${limit}`);
  if (!shownId() && jobs.length) show(jobs[0]);
  refreshWait(jobs);
  keep($("#gallery"), jobs, (job) => job.id, () => html("li", {}, html("button")), drawTile);
  $("#older").hidden = !more || limit === MOST;
}

function drawTile(item, job) {
  const button = $("button", item), [output] = job.outputs;
  const waiting = job.position ? `number ${job.position}` : job.status;
  if (item.dataset.state !== waiting) {
    item.dataset.state = waiting;
    const tile = !output ? html("span", {}, waiting)
      : kindOf(output) === "sound" ? html("span", {}, `♪ ${seconds(output.duration)}`)
      : kindOf(output) === "video" ? html("video", { src: fileOf(output), preload: "metadata", tabindex: -1 })
      : html("img", { src: fileOf(output), alt: "", loading: "lazy" });
    tile.className = "tile";
    button.replaceChildren(tile, html("span", { class: "caption" }, captionOf(job).slice(0, 200)));
    const count = job.outputs.length || (job.settings.n ?? 1), kind = output ? kindOf(output) : "output";
    const what = count > 1 ? `${count} ${kind}s` : ["video", "sound"].includes(kind) ? kind : "";
    const facts = [what, job.model].filter(Boolean).join(" · ");
    button.append(html("span", { class: "caption facts", title: facts }, facts));
    button.ariaBusy = !isOver(job);
  }
  flag(button, "aria-current", job.id === shownId());
  button.onclick = () => {
    show(job, { reveal: true });
    for (const other of $("#gallery").querySelectorAll("button")) flag(other, "aria-current", other === button);
  };
}

$("#older").onclick = () => {
  limit = Math.min(limit + 2 * PAGE, MOST);
};
