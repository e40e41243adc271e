// The runs of trainers, and the curves, ranks and events of one.

import { get } from "./api.js";
import { chart, colour, ticks } from "./chart.js";
import { h } from "./dom.js";
import { ago, clock, count, date, duration, number } from "./format.js";
import { badge, card, chips, empty, facts, gaps, heading, idLink, link, table, traceback } from "./parts.js";

const time = (row) => duration(1000 * (row.elapsed_s + (row.state === "running" ? row.age_s : 0)));
const latest = (row, most) => Object.entries(row.metrics).slice(0, most).map(([name, value]) => `${name} ${value == null ? "not finite" : number(value, 6)}`).join(", ");

export async function trainings() {
  const answer = await get("trainings");
  const columns = [
    ["Run", (row) => link("train", row.id, row.name), "name"],
    ["State", (row) => badge(row.state)],
    ["Workers", (row) => count(row.workers), "number wide"],
    ["Reports", (row) => count(row.iteration), "number"],
    ["Latest", (row) => latest(row, 3), "name wide"],
    ["Time", time, "number wide"],
    ["Started", (row) => ago(row.start_time_ms), "number wide"],
  ];
  return [heading("Train"), gaps(answer), h("section.card", table(columns, answer.rows, "No trainer has run since the head started."))];
}

function curve(metric, reports) {
  const points = reports.filter(([, metrics]) => metric in metrics).map(([iteration, metrics]) => [iteration, metrics[metric]]);
  const values = points.map((point) => point[1]).filter((value) => value != null);
  if (!values.length) return empty("Rank 0 has reported no finite number yet.");
  const x = { ticks: ticks(0, points.at(-1)[0], 6, 1), label: number, tip: (iteration) => `Report ${count(iteration)}` };
  const y = { ticks: ticks(Math.min(...values), Math.max(...values), 8), label: (value) => number(value, 5) };
  const title = `${metric} by report`;
  return h("div.curves", chart(title, [{ name: metric, classes: colour(0), points }], x, y), h("p.note", title));
}

export async function training({ id, parameters }) {
  const answer = await get(`trainings/${id}`);
  const { row, points } = answer;
  const names = [...new Set(points.flatMap(([, metrics]) => Object.keys(metrics)))];
  const metric = names.includes(parameters.metric) ? parameters.metric : (names.find((name) => name.includes("loss")) ?? names[0]);
  const ranks = [
    ["Rank", (place) => String(answer.ranks.indexOf(place)), "number"],
    ["Actor", (place) => idLink("actors", place.actor_id)],
    ["Node", (place) => link("nodes", place.node_id, `${place.hostname} (${place.ip})`), "name"],
    ["Pid", (place) => String(place.pid), "number wide"],
    ["GPUs", (place) => place.gpus.join(", "), "wide"],
  ];
  return [
    heading(row.name, badge(row.state)),
    gaps(answer),
    h("section.card", facts([
      ["Reports", count(row.iteration)],
      ["Latest", latest(row)],
      ["Checkpoint", row.checkpoint ?? "None"],
      ["Restarts", count(Math.max(row.restarts, 0))],
      ["Time", time(row)],
      ["Started", date(row.start_time_ms)],
      ["Folder", row.path],
      ["Job", idLink("jobs", row.job_id)],
    ])),
    row.error != null && card("Error", null, traceback(row.error)),
    card("Metrics", names.length > 1 && chips("metric", metric, names.map((name) => [name, name])), curve(metric, points)),
    card("Workers", null, table(ranks, answer.ranks, "The workers wait for their resources.")),
    answer.events.length > 0 && card("Events", null, traceback(answer.events.map(([timeMs, text]) => `${clock(timeMs)}  ${text}`).join("\n"))),
  ];
}
