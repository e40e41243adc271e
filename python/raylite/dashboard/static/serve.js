// Serve's applications: each deployment's state, request rate, latency and errors.

import { get } from "./api.js";
import { h } from "./dom.js";
import { ago, count, duration, number, sum } from "./format.js";
import { badge, card, empty, gaps, heading, table, traceback } from "./parts.js";

const WINDOW_MS = 20_000;

let samples = []; // This page's recent answers, oldest first.

/** The upper end of the bucket that holds this share of the requests. */
function quantile(buckets, boundaries, share) {
  let left = share * sum(buckets);
  if (!left) return "";
  const index = buckets.findIndex((each) => (left -= each) <= 0);
  return index < boundaries.length ? `≤ ${duration(boundaries[index])}` : `> ${duration(boundaries.at(-1))}`;
}

function application(name, app, answer) {
  const seconds = (answer.now_ms - samples[0].now_ms) / 1000;
  const rows = Object.entries(app.deployments).map(([deployment, row]) => {
    const earlier = samples[0].applications[name]?.deployments[deployment];
    const isComparable = seconds > 0 && earlier && earlier.requests <= row.requests;
    const recent = isComparable ? row.buckets.map((each, index) => each - (earlier.buckets[index] ?? 0)) : [];
    const rate = isComparable ? (row.requests - earlier.requests) / seconds : null;
    return { ...row, name: deployment, rate, buckets: sum(recent) > 0 ? recent : row.buckets };
  });
  const columns = [
    ["Deployment", (row) => row.name, "name"],
    ["State", (row) => badge(row.status)],
    ["Replicas", (row) => Object.entries(row.replica_states).map(([state, n]) => badge(state, `${count(n)} `)), "wide"],
    ["Requests/s", (row) => number(row.rate, 3), "number"],
    ["Median", (row) => quantile(row.buckets, answer.boundaries_ms, 0.5), "number wide"],
    ["p99", (row) => quantile(row.buckets, answer.boundaries_ms, 0.99), "number wide"],
    ["Requests", (row) => count(row.requests), "number wide"],
    ["Errors", (row) => count(row.errors), "number"],
    ["503s", (row) => count(row.dropped), "number wide"],
  ];
  const where = app.route_prefix == null ? "No route" : `${answer.url ?? ""}${app.route_prefix}`;
  const message = (row) => h("details", { open: row.status !== "UPDATING" }, h("summary", row.name), traceback(row.message));
  return card(name,
    [badge(app.status), h("span.note", `${where}, deployed ${ago(1000 * app.last_deployed_time_s)}`)],
    table(columns, rows, "It has no deployments."),
    rows.filter((row) => row.message).map(message));
}

export async function serve() {
  const answer = await get("serve");
  samples = [...samples.filter((each) => answer.now_ms - each.now_ms < WINDOW_MS), answer];
  const cards = Object.entries(answer.applications).map(([name, app]) => application(name, app, answer));
  return [
    heading("Serve", h("span.note", "Rates and latencies are of the last 20 s, or with no traffic, of all requests")),
    gaps(answer),
    cards.length ? cards : h("section.card", empty("No application is deployed.")),
  ];
}
