// Draws the answer of /timeline: a lane for each worker, and a bar for each span.

import { $, html, keep, svg } from "./dom.js";

export const WINDOW_SECONDS = 30;
const BUSY_SECONDS = 10;
const [ROW, LABEL, GAP] = [9, 18, 6];
const MOVED = { lost: "was lost on", paused: "made way on" };
const MOST_MOVES = 5;

export const laneOf = (engine, worker) => (engine ? `${engine}/${worker}` : worker);

const spansIn = ({ spans }, lane) =>
  spans.filter((span) => laneOf(span.engine, span.worker) === lane).sort((a, b) => a.began - b.began);

/** How much of the last seconds a worker held any sample, counting from `since` at the earliest. */
export function busyShare(timeline, lane, since = 0) {
  const start = Math.max(timeline.now - BUSY_SECONDS, since);
  let [covered, until] = [0, start];
  for (const span of spansIn(timeline, lane)) {
    const ended = span.ended ?? timeline.now;
    covered += Math.max(ended - Math.max(span.began, until), 0);
    until = Math.max(until, ended);
  }
  return covered / (timeline.now - start || 1);
}

function colour({ job }) {
  if (!job) return "grey";
  const hue = [...job].reduce((hash, letter) => (hash * 31 + letter.charCodeAt(0)) % 3593, 7);
  return `oklch(0.68 0.14 ${(hue * 137.5) % 360})`;
}

const nameOf = (span) => `Sample ${span.samples.join(", ")} of ${span.job ? `job ${span.job}` : "another key's job"}`;

const successorOf = (span, spans) =>
  spans.find((other) => other.group === span.group && other.stage === span.stage
    && other !== span && !other.leader && other.began >= span.ended && other.samples.includes(span.samples[0]));

export function drawTimeline(timeline, workers) {
  const chart = $("#timeline"), { now } = timeline, width = chart.clientWidth;
  const spans = timeline.spans.toSorted((a, b) => a.began - b.began);
  const x = (time) => Math.max(width * (1 - (now - (time ?? now)) / WINDOW_SECONDS), 0);
  // A worker that has gone keeps its lane for as long as it has bars.
  const lanes = new Set([...workers.map((w) => w.lane), ...spans.map((s) => laneOf(s.engine, s.worker))]);
  const [back, front, middles] = [[], [], new Map()];
  let top = 0;

  for (const lane of lanes) {
    front.push(svg("text", { y: top + LABEL - 5 }, lane));
    top += LABEL;
    const rows = [];
    for (const span of spansIn(timeline, lane)) {
      const free = rows.findIndex((until) => until <= span.began), row = free < 0 ? rows.length : free;
      rows[row] = span.ended ?? Infinity;
      const y = top + 2 + row * ROW, left = x(span.began);
      middles.set(span, y + ROW / 2 - 1);
      const size = { x: left, y, width: Math.max(x(span.ended) - left, 2), height: ROW - 2, rx: 2 };
      const doing = span.leader ? `helping ${span.leader}` : span.end ?? "running";
      const title = svg("title", {}, `${nameOf(span)} on ${lane}: ${doing}`);
      front.push(svg("rect", { ...size, fill: colour(span), opacity: span.leader ? 0.45 : 1 }, title));
    }
    const height = Math.max(rows.length, 2) * ROW + 2;
    back.push(svg("rect", { class: "lane", y: top, width, height, rx: 3 }));
    top += height + GAP;
  }
  for (let ago = 5; ago < WINDOW_SECONDS; ago += 5) {
    const at = x(now - ago);
    back.push(svg("line", { class: "tick", x1: at, x2: at, y1: LABEL, y2: top }));
    back.push(svg("text", { x: at, y: top + 13, "text-anchor": "middle" }, `−${ago} s`));
  }

  const moves = spans.filter((span) => span.end in MOVED).map((span) => [span, successorOf(span, spans)]);
  for (const [span, next] of moves) {
    const [cx, cy] = [x(span.ended), middles.get(span)];
    if (next) front.push(svg("path", { class: `move ${span.end}`, d: `M${cx} ${cy}L${x(next.began)} ${middles.get(next)}` }));
    front.push(svg("circle", { class: `mark ${span.end}`, cx, cy, r: 4 }));
  }
  chart.setAttribute("height", top + LABEL);
  chart.replaceChildren(...back, ...front);

  const stories = moves.slice(-MOST_MOVES).reverse().map(([span, next]) => {
    const sequel = next ? `, and went on at ${laneOf(next.engine, next.worker)}` : "";
    return `${nameOf(span)} ${MOVED[span.end]} ${laneOf(span.engine, span.worker)}${sequel}.`;
  });
  keep($("#moves"), [...new Set(stories)], (story) => story, (story) => html("li", {}, story));
}
