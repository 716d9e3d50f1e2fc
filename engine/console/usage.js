// What this key has used lately. The admin's key shows every tenant.

import { call, download, report, storedKey } from "./api.js";
import { $, html, keep, say } from "./dom.js";

const DAYS = 30;
const MOST_ROWS = 200;
const REFRESH_MS = 5000;
const COLUMNS = ["day", "tenant", "model", "jobs", "outputs", "pixels", "steps", "device_seconds"];

let shownAt = -Infinity;

const path = () => `usage?since=${new Date(Date.now() - (DAYS - 1) * 864e5).toISOString().slice(0, 10)}`;
const withKey = () => ({ key: storedKey("admin-key") || storedKey() });
const text = (value) => (typeof value === "number" ? value.toLocaleString("en", { maximumFractionDigits: 2 }) : value);

export async function refreshUsage() {
  if (performance.now() - shownAt < REFRESH_MS) return;
  shownAt = performance.now();
  const rows = (await call(path(), withKey())).data.reverse();
  const more = rows.length > MOST_ROWS ? ` The CSV has all ${rows.length} rows.` : "";
  say($("#usage-hint"), rows.length ? `The last ${DAYS} days, in UTC.${more}` : `No job has ended in the last ${DAYS} days.`);
  $("#usage").hidden = !rows.length;
  keep(
    $("#usage tbody"),
    rows.slice(0, MOST_ROWS),
    (row) => JSON.stringify([row.day, row.tenant, row.model]),
    () => html("tr", {}, ...COLUMNS.map(() => html("td"))),
    (line, row) => COLUMNS.forEach((name, index) => say(line.children[index], text(row[name]))),
  );
}

$("#usage-csv").onclick = () =>
  download(`${path()}&format=csv`, "usage.csv", withKey()).catch((error) => report($("#admin-error"), error));
