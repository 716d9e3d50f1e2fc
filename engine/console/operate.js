// The pools, and how they are coping.

import { administer, call, report } from "./api.js";
import { $, fromTemplate, html, keep, offer, say, seconds } from "./dom.js";
import { WINDOW_SECONDS, busyShare, drawTimeline, laneOf } from "./timeline.js";

const STAGES = ["encoder", "denoiser", "decoder"];
/** Below this share of busy time, a pool holds nothing up. */
const PRESSED = 0.7;
const TYPING_MS = 3000;

/** When each worker was last seen not to be ready. It cannot have been idle before that. */
const unreadyAt = new Map();

const poolName = (stage) => `${stage[0].toUpperCase()}${stage.slice(1)}s`;
const percent = (share) => `${Math.round(100 * share)}%`;

export async function refreshOperate({ queue, running, latency, models, workers: everyone }) {
  const timeline = await call(`timeline?seconds=${WINDOW_SECONDS}`);
  offer($("#pools-of"), models.map((model) => model.name));
  $("#pools-of").parentElement.hidden = models.length < 2;
  const model = models.find((model) => model.name === $("#pools-of").value);
  const workers = everyone.map((worker) => ({ ...worker, lane: laneOf(worker.engine, worker.id) }));
  for (const { lane, state } of workers) if (state === "starting") unreadyAt.set(lane, timeline.now);
  const pools = STAGES.map((stage) => {
    const own = workers.filter((worker) => worker.stage === stage && worker.models.includes(model?.name));
    const ready = own.filter((worker) => worker.state === "ready");
    const shares = ready.map(({ lane }) => busyShare(timeline, lane, unreadyAt.get(lane)));
    const busy = shares.reduce((sum, share) => sum + share, 0) / (ready.length || 1);
    return { stage, workers: own, ready: ready.length, busy, model, size: model?.pools?.[`${stage}s`] };
  });
  const held = new Set(timeline.spans.filter((span) => !span.ended).map((span) => span.group));
  const paused = Math.max(running - held.size, 0);
  say($("#queue"), `${queue.waiting} of ${queue.capacity} waiting${paused ? `, ${paused} paused` : ""}`);
  say($("#latency"), latency.jobs ? `median ${seconds(latency.p50)}, p95 ${seconds(latency.p95)}` : "No jobs");
  say($("#bottleneck"), bottleneck(pools));
  keep($("#pools"), pools, (pool) => `${model?.name} ${pool.stage}`, (pool) => makePool(pool, model), drawPool);
  drawTimeline(timeline, workers);
}

function bottleneck(pools) {
  const stalled = pools.find((pool) => pool.workers.length && !pool.ready);
  if (stalled) return `${poolName(stalled.stage)}, none ready`;
  const busiest = pools.reduce((a, b) => (b.busy > a.busy ? b : a));
  return busiest.busy < PRESSED ? "None" : `${poolName(busiest.stage)}, ${percent(busiest.busy)} busy`;
}

async function order(path, method, body) {
  report($("#admin-error"), null);
  await administer(path, { method, body }).catch((error) => report($("#admin-error"), error));
}

function makePool({ stage }, model) {
  const card = fromTemplate("#pool"), input = $("input", card);
  card.ariaLabel = poolName(stage);
  input.ariaLabel = `Number of ${stage}s`;
  $("form", card).onsubmit = (event) => {
    event.preventDefault();
    order("pools", "PATCH", { model: model.name, [`${stage}s`]: input.value }).then(() => delete input.dataset.typed);
  };
  input.oninput = () => (input.dataset.typed = Date.now());
  return card;
}

function summary({ stage, workers, ready, busy, model, size }) {
  const others = workers.length - ready;
  if (ready) return `${percent(busy)} busy${others ? `, ${others} not ready` : ""}`;
  if (others) return "none is ready";
  if (size) return "no worker is awake";
  if (model?.pools && stage !== "denoiser") return "fused into the denoisers";
  return !model ? "no model" : model.state === "ready" ? "stopped" : `the model is ${model.state}`;
}

function drawPool(card, pool) {
  const { stage, workers, size } = pool, input = $("input", card);
  say($("h2", card), `${poolName(stage)}: ${summary(pool).replace("is failed", "has failed")}`);
  $("form", card).hidden = !size;
  // What an admin is typing stays, until it is sent, left or overtaken by another change.
  const typing = input.dataset.typed && ($("form:focus-within", card) || $("dialog[open]") || Date.now() - input.dataset.typed < TYPING_MS);
  if (!typing || input.dataset.size !== String(size)) {
    if (input.value !== String(size ?? "")) input.value = size ?? "";
    delete input.dataset.typed;
  }
  input.dataset.size = size;
  keep($("ul", card), workers, (worker) => worker.lane, makeWorker, drawWorker);
}

function makeWorker({ id, engine, lane }) {
  const row = fromTemplate("#worker"), only = engine ? `?engine=${encodeURIComponent(engine)}` : "";
  say($("b", row), lane);
  $("button", row).ariaLabel = `Drain ${lane}`;
  $("button", row).onclick = () => order(`workers/${id}/drain${only}`, "POST");
  return row;
}

function drawWorker(row, { state, slots, active, device, completed, restarts, memory_bytes: bytes, error }) {
  say($(".state", row), state);
  $(".state", row).dataset.state = state;
  $("button", row).disabled = state !== "ready";
  $(".slots", row).ariaLabel = `${active} of ${slots} slots taken`;
  $(".slots", row).replaceChildren(...Array.from({ length: slots }, (_, slot) => html("i", { class: slot < active ? "taken" : "" })));
  const facts = [device, bytes && `${(bytes / 1e9).toFixed(1)} GB`, `${completed} done`, restarts && `${restarts} restarted`, error];
  say($(".hint", row), facts.filter(Boolean).join(" · "));
}
