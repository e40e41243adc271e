// Tune's experiments, and the learning curves of one.

import { get } from "./api.js";
import { chart, colour, swatch, ticks } from "./chart.js";
import { h } from "./dom.js";
import { ago, count, date, duration, number, sum } from "./format.js";
import { badge, card, chips, empty, facts, gaps, heading, idLink, link, meter, searchBox, table, traceback } from "./parts.js";

const COLOURED_TRIALS = 8;
const PARAMETER_COLUMNS = 6;

const states = (row) => Object.entries(row.counts).map(([state, n]) => badge(state, `${count(n)} `));
const goal = (row) => row.metric && `${{ max: "highest", min: "lowest" }[row.mode] ?? ""} ${row.metric}`;

function progress(row) {
  const done = (row.counts.TERMINATED ?? 0) + (row.counts.ERROR ?? 0);
  return row.total ? meter(done, row.total, `${count(done)} of ${count(row.total)}`) : `${count(done)} done`;
}

export async function experiments() {
  const answer = await get("experiments");
  const columns = [
    ["Experiment", (row) => link("tune", row.id, row.name), "name"],
    ["State", (row) => badge(row.state)],
    ["Progress", progress],
    ["Trials", states, "wide"],
    ["Goal", goal, "name wide"],
    ["Started", (row) => ago(row.start_time_ms), "number wide"],
  ];
  return [heading("Tune"), gaps(answer), h("section.card", table(columns, answer.rows, "No Tune experiment has run since the head started."))];
}

export async function experiment({ id, parameters: { metric: wanted, scale = "", search = "" } }) {
  const answer = await get(`experiments/${id}`, { metric: wanted });
  const { row, metric } = answer;
  const sign = metric === row.metric && row.mode ? { max: -1, min: 1 }[row.mode] : 0;
  const rank = (trial) => (trial.values.at(-1) == null ? Number.MAX_VALUE : sign * trial.values.at(-1));
  const words = (trial) => [trial.name, trial.status, ...Object.entries(trial.parameters).map((pair) => pair.join("="))];
  const trials = answer.trials.filter((trial) => words(trial).join(" ").toLowerCase().includes(search.toLowerCase()));
  trials.sort((a, b) => rank(a) - rank(b));
  // Colours go by age, so that they stay while the ranks change.
  const leaders = answer.trials.filter((trial) => trials.slice(0, COLOURED_TRIALS).includes(trial));
  for (const trial of trials) trial.classes = leaders.includes(trial) ? colour(leaders.indexOf(trial)) : "faint";

  const names = [...new Set(trials.flatMap((trial) => Object.keys(trial.parameters)))].slice(0, PARAMETER_COLUMNS);
  const columns = [
    ["Trial", (trial) => [swatch(trial.classes), trial.name], "name"],
    ["State", (trial) => badge(trial.status)],
    [metric ?? "", (trial) => number(trial.values.at(-1), 5), "number"],
    ...names.map((name) => [name, (trial) => trial.parameters[name], "number wide"]),
    ["Iterations", (trial) => number(trial.steps.at(-1)), "number wide"],
    ["Time", (trial) => trial.seconds != null && duration(1000 * trial.seconds), "number wide"],
  ];
  const failure = (trial, index) => h("details", { open: !index }, h("summary", trial.name), traceback(trial.error));
  const failed = trials.filter((trial) => trial.error);
  const made = sum(Object.values(row.counts)) - (row.counts.PENDING ?? 0);
  return [
    heading(row.name, badge(row.state)),
    gaps(answer),
    h("section.card", facts([
      ["Progress", progress(row)], ["Trials", states(row)], ["Goal", goal(row)], ["Trainable", row.trainable],
      ["Started", date(row.start_time_ms)], ["Job", idLink("jobs", row.job_id)], ["Folder", row.folder],
    ])),
    card("Learning curves",
      [chips("metric", metric, row.metrics.map((name) => [name, name])), chips("scale", scale, [["", "linear"], ["log", "log"]])],
      curves(trials, metric, scale === "log")),
    card("Trials",
      [h("span.note", made > answer.trials.length && `${answer.trials.length} of ${count(made)}: the live, the best and the first that failed`),
        searchBox(search, "Search by name or parameter")],
      table(columns, trials, search ? "No trials match." : "No trial has started yet.")),
    failed.length > 0 && card("Failures", null, failed.map(failure)),
  ];
}

function curves(trials, metric, isLog) {
  const scaled = (value) => (value == null || (isLog && value <= 0) ? null : isLog ? Math.log10(value) : value);
  const lines = trials.map(({ name, classes, steps, values }) => ({
    name,
    classes,
    points: steps.map((step, index) => [step, scaled(values[index])]).filter(([step, value]) => step != null && value != null),
  })).reverse(); // The best is drawn last.
  const points = lines.flatMap((line) => line.points);
  if (!points.length) return empty(isLog ? "No value is above 0." : "No trial has reported a number yet.");
  const [steps, values] = [0, 1].map((column) => points.map((point) => point[column]));
  const x = { ticks: ticks(0, Math.max(...steps), 6, 1), label: number, tip: (step) => `Iteration ${count(step)}` };
  const y = {
    ticks: ticks(Math.min(...values), Math.max(...values), 8, isLog ? 1 : 0),
    label: (value) => number(isLog ? 10 ** value : value, 5),
  };
  return h("div.curves", chart(`${metric} by iteration`, lines, x, y), h("p.note", `${metric} by iteration`));
}
