// A request's further files, such as videos and sounds. Each is uploaded once, and shown meanwhile.

import { call } from "./api.js";
import { $, html, keep } from "./dom.js";

export const inputs = Object.fromEntries([...document.querySelectorAll("[data-input]")].map((input) => [input.dataset.input, input]));

const addresses = new WeakMap(), uploads = new WeakMap();

function addressOf(field) {
  const [file] = inputs[field].files;
  if (!addresses.has(file)) addresses.set(file, URL.createObjectURL(file));
  return addresses.get(file);
}

export function draw(given) {
  keep($("#clips"), given.filter((field) => field in inputs), addressOf, (field) => {
    const input = inputs[field], name = input.parentElement.firstChild.textContent.trim().toLowerCase();
    const tag = { image: "img", video: "video", audio: "audio" }[input.accept.split("/")[0]];
    const player = html(tag, { src: addressOf(field), "aria-label": name, ...(tag === "img" ? {} : { controls: "" }) });
    // A browser may be unable to play a file that the server can read.
    player.onerror = () => (player.hidden = true);
    const remove = html("button", { type: "button", class: "quiet" }, `Remove ${name}`);
    remove.onclick = () => {
      input.value = "";
      input.onchange();
      input.focus();
    };
    return html("div", {}, player, remove);
  });
}

/** The file is sent again only if the server no longer has it. */
export async function uploaded(field) {
  const [file] = inputs[field].files, known = uploads.get(file);
  if (!(known && (await call(`uploads/${known}`).catch(() => null)))) {
    const answer = await call("uploads", { method: "POST", body: file }).catch((error) => {
      throw Object.assign(error, { param: field });
    });
    uploads.set(file, answer.id);
  }
  return { upload: uploads.get(file) };
}
