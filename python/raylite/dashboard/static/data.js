// The runs of datasets, and the stages of one.

import { get } from "./api.js";
import { h } from "./dom.js";
import { ago, bytes, count, date, duration, plural } from "./format.js";
import { badge, card, facts, gaps, heading, idLink, link, meter, table, traceback } from "./parts.js";

const isLive = (row) => row.state === "running";
const time = (row) => duration(1000 * (row.elapsed_s + (isLive(row) ? row.age_s : 0)));
const rows = (row) => count(row.stages.at(-1)?.rows ?? 0);

function progress({ tasks_done: done, tasks_total: total }) {
  return total ? meter(done, total, `${count(done)} of ${plural(total, "task")}`) : plural(done, "task");
}

export async function runs() {
  const answer = await get("datasets");
  // The first stage with work left is the one whose total is known soonest.
  const current = ({ stages }) => stages.find((stage) => stage.tasks_done !== stage.tasks_total) ?? stages.at(-1);
  const columns = [
    ["Dataset", (row) => link("data", row.id, row.name), "name"],
    ["State", (row) => badge(row.state)],
    ["Stage", (row) => isLive(row) && current(row)?.name, "name wide"],
    ["Progress", (row) => isLive(row) && current(row) && progress(current(row)), "wide"],
    ["Rows", rows, "number"],
    ["Time", time, "number wide"],
    ["Started", (row) => ago(row.start_time_ms), "number wide"],
  ];
  return [heading("Data"), gaps(answer), h("section.card", table(columns, answer.rows, "No dataset has run for over half a second since the head started."))];
}

export async function run({ id }) {
  const answer = await get(`datasets/${id}`);
  const { row } = answer;
  const columns = [
    ["Stage", (stage) => stage.name, "name"],
    ["Progress", progress],
    ["Running", (stage) => isLive(row) && count(stage.tasks_running), "number wide"],
    ["Actors", (stage) => stage.actors > 0 && count(stage.actors), "number wide"],
    ["Rows", (stage) => count(stage.rows), "number"],
    ["Blocks", (stage) => count(stage.blocks), "number wide"],
    ["Size", (stage) => bytes(stage.bytes), "number wide"],
  ];
  return [
    heading(row.name, badge(row.state)),
    gaps(answer),
    h("section.card", facts([["Rows", rows(row)], ["Time", time(row)], ["Started", date(row.start_time_ms)], ["Job", idLink("jobs", row.job_id)]])),
    card("Stages", h("span.note", "Rows, blocks and size are each stage's output so far"), table(columns, row.stages, "No stage has started yet.")),
    row.error != null && card("Error", null, traceback(row.error)),
  ];
}
