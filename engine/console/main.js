// Chooses the view, and keeps it up to date.

import { askForKey, call, pause, startOver, storedKey } from "./api.js";
import { $, flag, say } from "./dom.js";
import { refreshForm } from "./form.js";
import { refreshGallery } from "./gallery.js";
import { refreshOperate } from "./operate.js";
import { refreshUsage } from "./usage.js";

const REFRESH_MS = 1000;

let keyDeclined = false;
let hasShown = false;
let wasAway = false;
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

function stalledPools({ name }, workers) {
  const own = workers.filter((worker) => worker.models.includes(name));
  return [...new Set(own.map((worker) => worker.stage))]
    .filter((stage) => !own.some((worker) => worker.stage === stage && worker.state === "ready"))
    .map((stage) => `No ${stage} of ${name} is ready. Its jobs wait until one is.`);
}

function trouble(status) {
  if (status.broker === "away") return "The server has lost its broker. Jobs wait until it is back.";
  const ready = status.models.filter((model) => model.state === "ready");
  if (ready.length) return ready.flatMap((model) => stalledPools(model, status.workers)).join(" ");
  const failed = status.models.find((model) => model.error);
  return failed ? `${failed.name} failed to load: ${failed.error}` : "No model is ready yet.";
}

async function refresh() {
  const status = await call("status");
  hasShown = true;
  say($("#notice"), trouble(status));
  if (wasAway && !$("#notice").textContent) {
    for (const stale of document.querySelectorAll("[data-passing]")) say(stale, "");
  }
  wasAway &&= Boolean($("#notice").textContent);
  $("#admin").hidden = !(storedKey("admin-key") || (storedKey() && status.admin));
  if ($("#create").hidden) await Promise.all([refreshOperate(status), refreshUsage()]);
  else await Promise.all([refreshForm(status), refreshGallery()]);
}

async function keepRefreshing() {
  for (;;) {
    const woken = new Promise((resolve) => (wake = resolve));
    try {
      if (!document.hidden) await refresh();
    } catch (error) {
      wasAway = true;
      const needsKey = error.code === "unauthorized";
      say($("#notice"), needsKey ? "This server needs a key." : error.message);
      if (needsKey && hasShown) return startOver({ revoked: "yes" });
      if (needsKey && !keyDeclined) {
        const reason = storedKey() ? "The server does not know that key."
          : storedKey("revoked") ? "The server no longer takes your key." : "This server needs a key.";
        sessionStorage.clear();
        const key = await askForKey(reason);
        if (key) sessionStorage.setItem("key", key);
        keyDeclined = !key;
        if (key) continue;
      }
    }
    $("#change-key").hidden = !(storedKey() || storedKey("admin-key") || keyDeclined);
    await Promise.race([woken, pause(REFRESH_MS)]);
  }
}

$("#change-key").onclick = async () => {
  const key = await askForKey("Each key has a history of its own.");
  if (key) startOver({ key });
};
addEventListener("hashchange", chooseView);
chooseView();
keepRefreshing();
