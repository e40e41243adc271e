// The searchable tables. The nodes do the searching, so only the rows shown ever travel.

import { change, get } from "./api.js";
import { h } from "./dom.js";
import { ago, bytes, count, elapsed } from "./format.js";
import { badge, chips, describe, gaps, heading, idLink, link, searchBox, short, table } from "./parts.js";

const PAGE_ROWS = 50;
const MAX_ROWS = 1000;
const NARROWERS = { name: "function", job_id: "job", actor_id: "actor", node_id: "node", parent_task_id: "parent" };

const logLink = (row) => row.worker_id && link("logs", null, "Log", { worker_id: row.worker_id });
const node = ["Node", (row) => idLink("nodes", row.node_id), "wide"];
const job = ["Job", (row) => idLink("jobs", row.job_id), "wide"];

export const LISTS = {
  jobs: {
    title: "Jobs",
    hint: "Search by command, id or status",
    filter: ["status", "RUNNING", "SUCCEEDED", "FAILED"],
    columns: [
      ["Command", (row) => link("jobs", row.job_id, row.entrypoint || row.job_id), "name"],
      ["Status", (row) => badge(row.status)],
      ["Id", (row) => h("span.id", row.submission_id ?? row.job_id), "wide"],
      ["Started", (row) => ago(row.start_time), "wide number"],
      ["Duration", (row) => elapsed(row.start_time, row.end_time), "number"],
      node,
    ],
  },
  actors: {
    title: "Actors",
    hint: "Search by class, name, id or state",
    filter: ["state", "ALIVE", "PENDING_CREATION", "RESTARTING", "DEAD"],
    columns: [
      ["Class", (row) => link("actors", row.actor_id, row.class_name), "name"],
      ["Name", (row) => row.name, "name wide"],
      ["State", (row) => badge(row.state)],
      ["Pending calls", (row) => count(row.pending_calls ?? 0), "number"],
      ["Restarts", (row) => row.num_restarts, "number wide"],
      ["Id", (row) => idLink("actors", row.actor_id), "wide"],
      job,
      node,
      ["", logLink, "wide"],
    ],
  },
  tasks: {
    title: "Tasks",
    hint: "Search by name, id or state",
    filter: ["state", "RUNNING", "RUNNING_IN_RAY_GET", "PENDING_NODE_ASSIGNMENT", "PENDING_ARGS_AVAIL", "FINISHED", "FAILED"],
    columns: [
      ["Name", (row) => link("tasks", row.task_id, row.name), "name"],
      ["State", (row) => [badge(row.state), row.error_type && h("span.note.wide", row.error_type)]],
      ["Submitted", (row) => ago(row.creation_time_ms), "number wide"],
      ["Duration", (row) => elapsed(row.start_time_ms, row.end_time_ms), "number"],
      ["Id", (row) => idLink("tasks", row.task_id), "wide"],
      job,
      node,
      ["", logLink, "wide"],
    ],
  },
  objects: {
    title: "Objects",
    hint: "Search by maker, id or place",
    filter: ["location", "memory", "disk", "inline", "pending"],
    columns: [
      ["Made by", (row) => link("objects", row.object_id, row.made_by || short(row.object_id)), "name"],
      ["Size", (row) => bytes(row.object_size), "number"],
      ["Place", (row) => badge(row.location)],
      ["Held by", (row) => row.holders.join(", "), "name wide"],
      ["Id", (row) => idLink("objects", row.object_id), "wide"],
      node,
    ],
  },
};

export async function list({ page, parameters }) {
  const { title, hint, filter: [field, ...values], columns } = LISTS[page];
  const limit = Math.min(Number(parameters.limit) || PAGE_ROWS, MAX_ROWS);
  const answer = await get(`list/${page}`, { ...parameters, limit });
  const narrowers = Object.entries(NARROWERS).filter(([name]) => parameters[name]).map(([name, words]) =>
    h("button", { type: "button", "aria-pressed": "true", title: "Remove this filter", onclick: () => change({ [name]: null }) },
      `${words}: ${name === "name" ? parameters.name : short(parameters[name])} ×`));
  const isNarrowed = narrowers.length || parameters.search || parameters[field];
  const more = limit < MAX_ROWS
    ? h("button.more", { type: "button", onclick: () => change({ limit: limit * 4 }) }, "Show more")
    : h("p.empty", `These are the first ${count(limit)}. Search to find others.`);
  return [
    heading(title, h("span.note", `${count(answer.rows.length)}${answer.has_more ? "+" : ""}`)),
    gaps(answer),
    h(
      "section.card",
      h("div.bar", searchBox(parameters.search, hint), h("div.chips", narrowers),
        chips(field, parameters[field] ?? "", [["", "all"], ...values.map((value) => [value, describe(value).words])])),
      table(columns, answer.rows, isNarrowed ? `No ${page} match.` : `There are no ${page}.`),
      answer.has_more && more,
    ),
  ];
}
