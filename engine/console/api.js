// The public API. Paths are relative, so the console also works under a proxy's prefix.

import { $, flag, say } from "./dom.js";

const PATIENCE_MS = 10_000;
const AWAY = "The server is not answering. This page keeps trying, and stored jobs are safe.";

export class Refusal extends Error {
  constructor({ message, code, param }) {
    super(message);
    Object.assign(this, { code, param });
  }
}

export const storedKey = (kind = "key") => sessionStorage.getItem(kind);

/** Resolves to the key, or to "" if none was given. */
export function askForKey(reason) {
  const dialog = $("#key-dialog"), input = $("input", dialog);
  say($("#key-reason"), reason);
  input.value = dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue && input.value.trim());
  });
}

/** Loads the page anew, so that nothing of the last key's is left: no picture, and no right. */
export function startOver(kept = {}) {
  sessionStorage.clear();
  for (const [name, value] of Object.entries(kept)) sessionStorage.setItem(name, value);
  location.reload();
}

// A seed can be too large for a JavaScript number, so it is text here and a number in JSON.
const parse = (text) =>
  JSON.parse(text, (key, value, { source } = {}) => (key === "seed" && source ? source : value));

export const stringify = (fields) =>
  JSON.stringify(fields, (key, value) =>
    key === "seed" && Number.isSafeInteger(Number(value)) ? Number(value) : value);

async function send(path, { method = "GET", body, key = storedKey(), signal }) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  let error;
  try {
    const answer = await fetch(path, { method, headers, signal, body: body instanceof Blob ? body : body && stringify(body) });
    if (answer.ok) return answer;
    ({ error } = await answer.json());
  } catch {
    // No answer at all, or a proxy's own page.
  }
  throw new Refusal(error ?? { code: "away", message: AWAY });
}

export async function call(path, options = {}) {
  const signal = options.method ? undefined : AbortSignal.timeout(PATIENCE_MS);
  return parse(await (await send(path, { signal, ...options })).text());
}

/** A link could not send the key. */
export async function download(path, name, options) {
  const href = URL.createObjectURL(await (await send(path, options)).blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  URL.revokeObjectURL(href);
}

const isDenied = (error) => ["forbidden", "unauthorized"].includes(error.code);

/** The admin's key is kept apart, as it has a history of its own, and only once it has worked. */
export async function administer(path, options) {
  let [typed, reason] = ["", "This needs the admin key."];
  for (;;) {
    const keep = () => typed && sessionStorage.setItem("admin-key", typed);
    try {
      const answer = await call(path, { ...options, key: typed || storedKey("admin-key") || storedKey() });
      keep();
      return answer;
    } catch (error) {
      if (!isDenied(error)) {
        if (error.code === "invalid_request") keep();
        throw error;
      }
      sessionStorage.removeItem("admin-key");
      if (typed) reason = "That is not the admin key.";
      if (!(typed = await askForKey(reason))) throw error;
    }
  }
}

/** Shows an error, and takes it away when the server is back if it was only about its absence. */
export function report(element, error, message = error?.message) {
  say(element, message ?? "");
  flag(element, "data-passing", ["away", "unavailable"].includes(error?.code));
}

export const jobPath = (id) => `jobs/${encodeURIComponent(id)}`;

export const fileOf = (output) => `files/${output.url.split("/").pop()}`;

export const suffixOf = (contentType) => contentType.split("/")[1].replace(/^mpeg$/, "mp3");

/** A job's events as [name, data]. EventSource cannot send a key. */
export async function* events(id, signal) {
  const answer = await send(`${jobPath(id)}/events`, { signal });
  const reader = answer.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done; ) {
    const frames = (rest + part.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames) {
      const [, name, data] = frame.match(/^event: (.*)\ndata: (.*)$/) ?? [];
      if (name) yield [name, parse(data)];
    }
  }
}

/** A command for each output, since one answer is one file. */
export function asCurl({ n = 1, seed, ...fields }, contentType) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = storedKey() ? ' -H "Authorization: Bearer $KEY"' : "";
  const start = `curl --fail ${quoted(new URL("generate", location).href)}${key} -H 'Accept: ${contentType}'`;
  const seeds = Array.from({ length: n }, (_, index) => String(BigInt(seed) + BigInt(index)));
  return seeds.map((seed) => `${start} -d ${quoted(stringify({ ...fields, seed }))} -o ${seed}.${suffixOf(contentType)}`).join("\n");
}

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
