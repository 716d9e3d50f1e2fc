// The inputs of a request: its files, and a mask that is painted over the image.

import * as clips from "./clips.js";
import { $ } from "./dom.js";

const KEY_STEP = 0.04;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const uploads = { image: $("#image"), control_image: $("#control"), ...clips.inputs, ip_adapter_image: $("#style") };
const photo = $("#painter img"), canvas = $("#painter canvas"), ring = $("#painter .brush");
let allowed = new Set();
let painted = false;
let listener = () => {};
/** It differs after every change to any picture. */
export let version = 0;
/** The brush, as shares of the width and the height. */
let place = [0.5, 0.5];

export const onChange = (given) => (listener = given);

function changed() {
  version += 1;
  listener();
}

/** The width of the image over its height, as far as the browser can tell. */
export const proportions = () =>
  given().includes("image") && photo.naturalWidth ? photo.naturalWidth / photo.naturalHeight : null;

export const inputOf = (field) => ({ ...uploads, mask_image: canvas.hidden ? uploads.image : canvas })[field];

export function clear() {
  for (const input of Object.values(uploads)) input.value = "";
  uploads.image.onchange();
}

export function startFrom(file) {
  const files = new DataTransfer();
  files.items.add(file);
  uploads.image.files = files.files;
  uploads.image.onchange();
}

export function allow(fields) {
  allowed = fields;
  for (const [field, input] of Object.entries(uploads)) input.parentElement.hidden = !fields.has(field);
  clips.draw(given());
  $("#painter").hidden = !given().includes("image");
  // A browser may be unable to show a file, such as HEIC, that the server can read.
  $(".easel").hidden = !photo.naturalWidth;
  canvas.hidden = $(".masking").hidden = !(fields.has("mask_image") && photo.naturalWidth);
}

export function given() {
  const [first, ...others] = Object.keys(uploads);
  return [first, "mask_image", ...others].filter((field) => (uploads[field]?.value ?? painted) && allowed.has(field));
}

export async function read() {
  const fields = {};
  for (const field of given()) {
    const file = uploads[field]?.files[0];
    fields[field] = !file ? whiteOnBlack() : await (field in clips.inputs ? clips.uploaded(field) : dataUrl(file));
  }
  return fields;
}

const dataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });

/** The server would repaint the transparent parts, which here are those that were left alone. */
function whiteOnBlack() {
  const mask = Object.assign(document.createElement("canvas"), { width: canvas.width, height: canvas.height });
  const pen = mask.getContext("2d");
  pen.drawImage(canvas, 0, 0);
  for (const [globalCompositeOperation, fillStyle] of [["source-in", "white"], ["destination-over", "black"]]) {
    Object.assign(pen, { globalCompositeOperation, fillStyle }).fillRect(0, 0, mask.width, mask.height);
  }
  return mask.toDataURL();
}

function clearMask() {
  [canvas.width, canvas.height] = [photo.naturalWidth, photo.naturalHeight];
  painted = false;
  changed();
}

function moveBrush(to, painting) {
  const from = place, size = $("#brush").valueAsNumber;
  place = to.map((share) => Math.min(Math.max(share, 0), 1));
  Object.assign(ring.style, { left: `${100 * place[0]}%`, top: `${100 * place[1]}%`, width: `${size}%` });
  if (!painting) return;
  const pen = canvas.getContext("2d");
  Object.assign(pen, { strokeStyle: "magenta", lineCap: "round", lineWidth: (canvas.width * size) / 100 });
  pen.beginPath();
  // A line without any length is not drawn.
  pen.moveTo(from[0] * canvas.width + 0.01, from[1] * canvas.height);
  pen.lineTo(place[0] * canvas.width, place[1] * canvas.height);
  pen.stroke();
  painted = true;
  changed();
}

const pointed = (event) => [event.offsetX / canvas.clientWidth, event.offsetY / canvas.clientHeight];

canvas.onpointerdown = (event) => {
  canvas.setPointerCapture(event.pointerId);
  moveBrush(pointed(event), false);
  moveBrush(place, true);
};
canvas.onpointermove = (event) => moveBrush(pointed(event), canvas.hasPointerCapture(event.pointerId));
canvas.onfocus = () => moveBrush(place, false);
canvas.onkeydown = (event) => {
  const way = event.key === " " ? [0, 0] : ARROWS[event.key];
  if (!way) return;
  event.preventDefault();
  moveBrush(place.map((share, axis) => share + KEY_STEP * way[axis]), event.key === " " || event.shiftKey);
};

photo.onload = photo.onerror = clearMask;
uploads.image.onchange = () => {
  URL.revokeObjectURL(photo.src);
  const [file] = uploads.image.files;
  if (file) photo.src = URL.createObjectURL(file);
  else photo.removeAttribute("src");
  clearMask();
};
for (const input of Object.values(uploads).slice(1)) input.onchange = () => changed();
$("#clear-mask").onclick = clearMask;
$("#remove-image").onclick = () => {
  uploads.image.value = "";
  uploads.image.onchange();
  uploads.image.focus();
};
