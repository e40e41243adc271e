// The page of one task, actor, job, object or node.

import { get } from "./api.js";
import { h } from "./dom.js";
import { bytes, count, date, elapsed, number } from "./format.js";
import { LISTS } from "./lists.js";
import { fetchLoad, loadCharts } from "./load.js";
import { logCard, workerLogs } from "./logs.js";
import { badge, card, facts, gaps, heading, idLink, link, table, traceback } from "./parts.js";

const RELATED_ROWS = 10;
const COPY_COLUMNS = [
  ["Node", (row) => idLink("nodes", row.node_id)],
  ["Place", (row) => badge(row.location)],
  ["Held by", (row) => row.holders.join(", "), "name"],
];

export async function details({ page, id, parameters }) {
  const answer = await get(`item/${page}/${id}`);
  const [title, state, pairs, sections] = await DETAILS[page](answer.row, answer, parameters);
  const [urgent, ...rest] = await Promise.all(sections);
  return [
    heading(title, badge(state)),
    gaps(answer),
    h("div", urgent),
    h("section.card", facts([...pairs, ["Id", h("span.id", id)]])),
    rest.map((section) => h("div", section)),
  ];
}

const waiting = (row) => row.waiting_for && card("What it waits for", null, h("p.prose", row.waiting_for));
const belonging = (row) => [["Job", idLink("jobs", row.job_id)], ["Node", idLink("nodes", row.node_id)]];

async function related(title, page, filter, isOptional = true) {
  const answer = await get(`list/${page}`, { ...filter, limit: RELATED_ROWS });
  if (isOptional && !answer.rows.length) return null;
  return card(title, link(page, null, "Show all", filter), table(LISTS[page].columns, answer.rows, "None is remembered."));
}

export const DETAILS = {
  tasks: (row, { others }) => [
    row.name,
    row.state,
    [
      ["Submitted", date(row.creation_time_ms)],
      ["Waited", row.start_time_ms && elapsed(row.creation_time_ms, row.start_time_ms)],
      ["Ran", elapsed(row.start_time_ms, row.end_time_ms)],
      ["Attempt", row.attempt_number + 1],
      ["Actor", idLink("actors", row.actor_id)],
      ["Parent", idLink("tasks", row.parent_task_id)],
      ...belonging(row),
      ["Process", row.worker_pid],
    ],
    [
      [waiting(row), row.error_message && card("Traceback", null, traceback(row.error_message))],
      others.map((each) => each.error_message && card(`Attempt ${each.attempt_number + 1}`, null, traceback(each.error_message))),
      related("Tasks that it submitted", "tasks", { parent_task_id: row.task_id }),
      row.worker_id && workerLogs(row.worker_id),
    ],
  ],
  actors: (row) => [
    row.class_name,
    row.state,
    [
      ["Name", row.name],
      ["Namespace", row.name && row.ray_namespace],
      ["Lifetime", row.is_detached && "detached"],
      ["Pending calls", count(row.pending_calls ?? 0)],
      ["Restarts", row.num_restarts],
      ...belonging(row),
      ["Process", row.pid || null],
    ],
    [
      [waiting(row), row.death_cause && card("Why it ended", null, traceback(row.death_cause.error_message))],
      related("Calls", "tasks", { actor_id: row.actor_id }),
      row.worker_id && workerLogs(row.worker_id),
    ],
  ],
  jobs: (row) => [
    row.entrypoint || `Job ${row.job_id}`,
    row.status,
    [
      ["Started", date(row.start_time)],
      ["Duration", elapsed(row.start_time, row.end_time)],
      ["Submission", row.submission_id],
      ["Node", idLink("nodes", row.node_id)],
      ["Process", row.pid],
    ],
    [
      row.message && card("Why it ended", null, h("p.prose", row.message)),
      related("Failed tasks", "tasks", { job_id: row.job_id, state: "FAILED" }),
      related("Tasks", "tasks", { job_id: row.job_id }, false),
      related("Actors", "actors", { job_id: row.job_id }),
      row.submission_id && logCard("Its log", { submission_id: row.submission_id }),
    ],
  ],
  objects: (row, { others }) => [
    "Object",
    row.location,
    [["Made by", row.made_by], ["Size", bytes(row.object_size)]],
    [null, card("On each node", null, table(COPY_COLUMNS, [row, ...others], ""))],
  ],
  nodes: async (row, _, parameters) => {
    const amount = (name, value) => (name.endsWith("memory") ? bytes(value) : number(value));
    const resources = Object.keys(row.resources_total).filter((name) => !name.startsWith("node:"));
    const columns = [
      ["Resource", (name) => name, "name"],
      ["Free", (name) => amount(name, row.resources_available[name] ?? 0), "number"],
      ["Total", (name) => amount(name, row.resources_total[name]), "number"],
    ];
    const labels = Object.entries(row.labels).filter(([key]) => key !== "ray.io/node-id");
    const isAlive = row.state === "ALIVE";
    return [
      row.node_name,
      row.state,
      [
        ["Address", row.node_ip],
        ["Role", row.is_head_node && "head"],
        ["Started", date(row.start_time_ms)],
        ["Labels", labels.map((pair) => pair.join("=")).join(", ")],
        ["Logs", isAlive && link("logs", null, "All files", { node_id: row.node_id })],
      ],
      [
        row.state_message && card("Why it ended", null, h("p.prose", row.state_message)),
        loadCharts([row], await fetchLoad(), parameters.minutes),
        isAlive && card("Resources", null, table(columns, resources, "It has none.")),
        related("Actors", "actors", { node_id: row.node_id }),
        related("Tasks", "tasks", { node_id: row.node_id }),
      ],
    ];
  },
};
