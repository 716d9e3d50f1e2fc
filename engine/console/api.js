// The public API. Paths are relative, so the console also works under a proxy's prefix.

import { $, say } from "./dom.js";

const PATIENCE_MS = 10_000;
const AWAY = "The server is not answering. This page keeps trying, and stored jobs are safe.";

export class Refusal extends Error {
  constructor({ message, code, param }) {
    super(message);
    Object.assign(this, { code, param });
  }
}

export const storedKey = (kind = "key") => sessionStorage.getItem(kind);

/** Resolves to whether a key was given. */
export function askForKey(reason, kind = "key") {
  const dialog = $("#key-dialog"), input = $("input", dialog);
  say($("#key-reason"), reason);
  input.value = dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      if (dialog.returnValue) sessionStorage.setItem(kind, input.value.trim());
      resolve(Boolean(dialog.returnValue));
    };
  });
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
    const answer = await fetch(path, { method, headers, signal, body: body && stringify(body) });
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

/** The admin's key is kept apart, as it has a history of its own. */
export async function administer(path, options) {
  for (;;) {
    try {
      return await call(path, { ...options, key: storedKey("admin-key") ?? storedKey() });
    } catch (error) {
      const denied = ["forbidden", "unauthorized"].includes(error.code);
      if (!(denied && (await askForKey("This needs the admin key.", "admin-key")))) throw error;
    }
  }
}

export const jobPath = (id) => `jobs/${encodeURIComponent(id)}`;

export const fileOf = (output) => `files/${output.url.split("/").pop()}`;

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

export function asCurl(fields) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = storedKey() ? ' -H "Authorization: Bearer $KEY"' : "";
  return `curl ${quoted(new URL("generate", location).href)}${key} -d ${quoted(stringify(fields))}`;
}

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
