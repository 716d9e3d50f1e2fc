// The pools, and how they are coping.

import { administer, call } from "./api.js";
import { $, fromTemplate, html, keep, offer, say, seconds } from "./dom.js";
import { WINDOW_SECONDS, busyShare, drawTimeline, laneOf } from "./timeline.js";

const STAGES = ["encoder", "denoiser", "decoder"];
/** Below this share of busy time, a pool holds nothing up. */
const PRESSED = 0.7;

const poolName = (stage) => `${stage[0].toUpperCase()}${stage.slice(1)}s`;
const percent = (share) => `${Math.round(100 * share)}%`;

export async function refreshOperate({ queue, latency, models, workers: everyone }) {
  const timeline = await call(`timeline?seconds=${WINDOW_SECONDS}`);
  offer($("#pools-of"), models.map((model) => model.name));
  $("#pools-of").parentElement.hidden = models.length < 2;
  const model = models.find((model) => model.name === $("#pools-of").value);
  const workers = everyone.map((worker) => ({ ...worker, lane: laneOf(worker.engine, worker.id) }));
  const pools = STAGES.map((stage) => {
    const own = workers.filter((worker) => worker.stage === stage && worker.models.includes(model?.name));
    const busy = own.reduce((sum, worker) => sum + busyShare(timeline, worker.lane), 0) / (own.length || 1);
    return { stage, workers: own, busy, size: model?.pools?.[`${stage}s`] };
  });
  const busiest = pools.reduce((a, b) => (b.busy > a.busy ? b : a));

  say($("#queue"), `${queue.waiting} of ${queue.capacity} waiting`);
  say($("#latency"), latency.jobs ? `median ${seconds(latency.p50)}, p95 ${seconds(latency.p95)}` : "No jobs");
  say($("#bottleneck"), busiest.busy < PRESSED ? "None" : `${poolName(busiest.stage)}, ${percent(busiest.busy)} busy`);
  keep($("#pools"), pools, (pool) => `${model?.name} ${pool.stage}`, (pool) => makePool(pool, model), drawPool);
  drawTimeline(timeline, workers);
}

async function order(path, method, body) {
  say($("#admin-error"), "");
  await administer(path, { method, body }).catch((error) => say($("#admin-error"), error.message));
}

function makePool({ stage }, model) {
  const card = fromTemplate("#pool"), input = $("input", card);
  card.ariaLabel = poolName(stage);
  input.ariaLabel = `Number of ${stage}s`;
  $("form", card).onsubmit = (event) => {
    event.preventDefault();
    order("pools", "PATCH", { model: model.name, [`${stage}s`]: input.value });
  };
  return card;
}

function drawPool(card, { stage, workers, busy, size }) {
  const empty = size ? "no worker is awake" : stage === "denoiser" ? "none" : "fused into the denoisers";
  say($("h2", card), `${poolName(stage)}: ${workers.length ? `${percent(busy)} busy` : empty}`);
  $("form", card).hidden = !size;
  // Only the default, so that what an admin is typing stays.
  $("input", card).defaultValue = size ?? "";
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
