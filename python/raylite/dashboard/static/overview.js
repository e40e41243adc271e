// The first page: problems, load, nodes and work.

import { change, get, href } from "./api.js";
import { colour, swatch } from "./chart.js";
import { h } from "./dom.js";
import { ago, bytes, count, number, plain, plural, sum } from "./format.js";
import { fetchLoad, loadCharts, nodeName } from "./load.js";
import { badge, card, describe, link, meter, table } from "./parts.js";

const KINDS = {
  stall: ["Stall", "waiting"],
  death: ["Death", "bad"],
  memory: ["Memory", "bad"],
  failure: ["Failure", "bad"],
  node: ["Node", "bad"],
};
const FIRST_PROBLEMS = 4;
const FIRST_FUNCTIONS = 8;

export async function overview({ parameters }) {
  const [answer, load] = await Promise.all([get("overview"), fetchLoad()]);
  const silent = answer.gaps.map((message) => ({ kind: "node", message, is_active: true }));
  return [
    problems([...silent, ...answer.problems], parameters.problems === "all"),
    loadCharts(answer.nodes, load, parameters.minutes),
    nodes(answer.nodes, load),
    h("div.pair", tasks(answer.tasks, parameters.functions === "all"), actors(answer.actors, parameters.classes === "all")),
    h("footer", `raylite ${answer.version}`),
  ];
}

function toggle(name, isAll, total, first) {
  const onclick = () => change({ [name]: isAll ? null : "all" });
  return total > first && h("button.more", { type: "button", onclick }, isAll ? "Show fewer" : `Show all ${total}`);
}

function problems(rows, isAll) {
  if (!rows.length) {
    return h("section.card.calm", h("h2", "No problems"), h("p", "Stalls, deaths, failures and memory pressure appear here, each with its cause."));
  }
  const active = rows.filter((row) => row.is_active).length;
  const tally = [active && `${active} now`, rows.length > active && `${rows.length - active} earlier`];
  return card(
    "Problems",
    h("span.note", tally.filter(Boolean).join(", ")),
    h("ul.problems", rows.slice(0, isAll ? undefined : FIRST_PROBLEMS).map(problem)),
    toggle("problems", isAll, rows.length, FIRST_PROBLEMS),
  );
}

/** The task's own page has the whole traceback. */
const withoutFrames = (text) => text.replace(/^Traceback \(most recent call last\):\n(?: .*\n)*/gm, "").trim();

function problem(row) {
  const [title, tone] = KINDS[row.kind] ?? ["Notice", "quiet"];
  const leads = [["tasks", row.task_id, row.kind === "failure" ? "Traceback" : "Task"], ["actors", row.actor_id, "Actor"], ["jobs", row.job_id, "Job"], ["nodes", !row.task_id && row.node_id, "Node"]];
  const when = row.is_active ? "now" : ago(row.time_ms);
  return h(
    "li",
    { class: row.is_active && `is-active ${tone}` },
    h("span.badge", { class: tone }, title),
    h("p", row.task_id ? withoutFrames(plain(row.message)) : plain(row.message).trim()),
    h("div.leads", h("span.note", when), leads.map(([page, id, text]) => id && link(page, id, text)),
      row.worker_id && link("logs", null, "Log", { worker_id: row.worker_id })),
  );
}

function nodes(rows, load) {
  const figures = (cell) => (row) => {
    const latest = row.state === "ALIVE" && load.get(row.node_id)?.latest;
    return latest && cell(latest);
  };
  const reserved = (name) => (row) => {
    const total = row.state === "ALIVE" && row.resources_total[name];
    const used = total - (row.resources_available[name] ?? 0);
    return total ? meter(used, total, `${number(used)} of ${number(total)}`) : null;
  };
  const space = (used, total) => figures((latest) => meter(latest[used], latest[total], `${bytes(latest[used])} of ${bytes(latest[total])}`, true));
  const columns = [
    ["Node", (row) => [swatch(colour(rows.indexOf(row))), link("nodes", row.node_id, nodeName(row, rows)), row.is_head_node && h("span.note", " (head)")], "name"],
    ["State", (row) => badge(row.state)],
    ["Address", (row) => row.node_ip, "wide"],
    ["CPUs reserved", reserved("CPU")],
    rows.some((row) => row.resources_total.GPU) && ["GPUs reserved", reserved("GPU"), "wide"],
    ["Memory", space("memory_used_bytes", "memory_limit_bytes"), "wide"],
    ["Object store", space("store_used_bytes", "store_capacity_bytes"), "wide"],
    ["Workers", figures((latest) => count(latest.worker_count)), "number wide"],
  ];
  const alive = rows.filter((row) => row.state === "ALIVE").length;
  return card("Nodes", h("span.note", `${alive} of ${rows.length} alive`), table(columns.filter(Boolean), rows, "No node has answered."));
}

const withTone = (counts, tone) => sum(Object.entries(counts).map(([state, n]) => (describe(state).tone === tone ? n : 0)));

function tasks(summary, isAll) {
  const urgency = ([, counts]) => Number(withTone(counts, "active") + withTone(counts, "waiting") > 0) + Number(counts.FAILED > 0) / 2;
  const rows = Object.entries(summary).sort((a, b) => urgency(b) - urgency(a));
  const column = (title, tone, state, classes = "") => [
    title,
    ([name, counts]) => {
      const n = withTone(counts, tone);
      return n ? h("a", { class: `text-${tone}`, href: href("tasks", null, { name, state }) }, count(n)) : h("span.note", "–");
    },
    `number ${classes}`,
  ];
  const columns = [
    ["Function", ([name]) => link("tasks", null, name, { name }), "name"],
    column("Waiting", "waiting"),
    column("Running", "active", null, "wide"),
    column("Finished", "good", "FINISHED"),
    column("Failed", "bad", "FAILED"),
  ];
  const total = sum(rows.flatMap(([, counts]) => Object.values(counts)));
  return card("Tasks", h("span.note", plural(total, "task")),
    table(columns, rows.slice(0, isAll ? undefined : FIRST_FUNCTIONS), "No task has been submitted yet."),
    toggle("functions", isAll, rows.length, FIRST_FUNCTIONS));
}

function actors(summary, isAll) {
  const rows = Object.entries(summary).sort(([, a], [, b]) => (b.ALIVE ?? 0) - (a.ALIVE ?? 0));
  const columns = [
    ["Class", ([name]) => link("actors", null, name, { search: name }), "name"],
    ["States", ([, counts]) => Object.entries(counts).map(([state, n]) => badge(state, `${count(n)} `))],
  ];
  const alive = sum(rows.map(([, counts]) => counts.ALIVE ?? 0));
  return card("Actors", h("span.note", `${count(alive)} alive`),
    table(columns, rows.slice(0, isAll ? undefined : FIRST_FUNCTIONS), "No actor has been made yet."),
    toggle("classes", isAll, rows.length, FIRST_FUNCTIONS));
}
