// Chooses the view, and keeps it up to date.

import { askForKey, call, pause, storedKey } from "./api.js";
import { $, flag, say } from "./dom.js";
import { refreshForm } from "./form.js";
import { refreshGallery } from "./gallery.js";
import { refreshOperate } from "./operate.js";

const REFRESH_MS = 1000;

let keyDeclined = false;
let wake = () => {};

function chooseView() {
  const chosen = location.hash === "#operate" ? "operate" : "create";
  for (const view of ["create", "operate"]) {
    $(`#${view}`).hidden = view !== chosen;
    flag($(`nav [href="#${view}"]`), "aria-current", view === chosen);
  }
  scrollTo(0, 0);
  wake();
}

function trouble(status) {
  if (status.broker === "away") return "The server has lost its broker. Jobs wait until it is back.";
  if (status.models.some((model) => model.state === "ready")) return "";
  const failed = status.models.find((model) => model.error);
  return failed ? `${failed.name} failed to load: ${failed.error}` : "No model is ready yet.";
}

async function refresh() {
  const status = await call("status");
  say($("#notice"), trouble(status));
  if ($("#create").hidden) await refreshOperate(status);
  else await Promise.all([refreshForm(status), refreshGallery()]);
}

async function keepRefreshing() {
  for (;;) {
    const woken = new Promise((resolve) => (wake = resolve));
    try {
      if (!document.hidden) await refresh();
    } catch (error) {
      const needsKey = error.code === "unauthorized";
      say($("#notice"), needsKey ? "This server needs a key." : error.message);
      if (needsKey && !keyDeclined) {
        const reason = storedKey() ? "The server does not know that key." : "This server needs a key.";
        if (await askForKey(reason)) continue;
        keyDeclined = true;
      }
    }
    $("#change-key").hidden = !(storedKey() || keyDeclined);
    await Promise.race([woken, pause(REFRESH_MS)]);
  }
}

$("#change-key").onclick = async () => {
  if (await askForKey("Each key has a history of its own.")) location.reload();
};
addEventListener("hashchange", chooseView);
chooseView();
keepRefreshing();
