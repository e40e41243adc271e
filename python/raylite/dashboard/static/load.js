// The charts of the nodes' load. The server is asked only for the points that are new.

import { get, now } from "./api.js";
import { chart, colour, swatch, ticks } from "./chart.js";
import { h } from "./dom.js";
import { bytes, clock, number, sum } from "./format.js";
import { chips, link } from "./parts.js";

const KEPT_MS = 30 * 60_000;
const BREAK_MS = 25_000; // Between two points, it means that the node was silent.
const MAX_POINTS = 300;
const LEGEND_NODES = 16;

const history = new Map();
let newestMs = 0;

/** Returns a map from each node's id to its latest figures and its points. */
export async function fetchLoad() {
  const answer = await get("history", { since: newestMs });
  for (const id of history.keys()) if (!(id in answer.nodes)) history.delete(id);
  for (const [id, { latest, points }] of Object.entries(answer.nodes)) {
    const known = (history.get(id)?.points ?? []).filter(([time]) => time > now() - KEPT_MS);
    const lastMs = known.at(-1)?.[0] ?? 0;
    history.set(id, { latest, points: [...known, ...points.filter(([time]) => time > lastMs)] });
    newestMs = Math.max(newestMs, points.at(-1)?.[0] ?? 0);
  }
  return history;
}

export function nodeName(node, nodes) {
  const isShared = nodes.some((other) => other !== node && other.node_name === node.node_name);
  return isShared ? `${node.node_name} (${node.node_id.slice(0, 6)})` : node.node_name;
}

export function loadCharts(nodes, load, minutes = "2") {
  const spanMs = Math.min(Math.max(Number(minutes) || 2, 1), 30) * 60_000;
  const end = Math.max(newestMs, now() - BREAK_MS);
  const shown = nodes.filter((node) => load.has(node.node_id));
  const living = shown.filter((node) => node.state === "ALIVE").map((node) => load.get(node.node_id));
  const total = (field) => sum(living.map(({ latest }) => latest[field]));
  const last = (column, weight = () => 1) => sum(living.map((each) => (each.points.at(-1)?.[column] ?? 0) * weight(each.latest)));
  const x = {
    ticks: [end - spanMs, end - spanMs / 2, end],
    label: (time) => (time === end ? "now" : `−${number((end - time) / 60_000)} min`),
    tip: clock,
  };

  function panel(title, column, figure, unit) {
    const lines = shown.map((node) => ({
      name: nodeName(node, nodes),
      classes: colour(nodes.indexOf(node)),
      points: pointsOf(load.get(node.node_id).points, column, end - spanMs),
    }));
    const most = lines.reduce((top, line) => Math.max(top, ...line.points.map((point) => point[1])), 1);
    const y = unit
      ? { ticks: [0, 50, 100], label: (value) => `${number(value, 3)}%` }
      : { ticks: ticks(0, most, 3), label: (value) => (value >= 1000 ? `${number(value / 1000)}k` : number(value)), tip: number };
    return h("section.card.load", h("h3", title), h("p.figure", figure), chart(title, lines, x, y));
  }

  const of = (part, whole) => [part, " ", h("small", whole)];
  const cpus = total("cpu_count");
  const spilled = total("spilled_bytes") ? `, ${bytes(total("spilled_bytes"))} on disk` : "";
  const legend = shown.slice(0, LEGEND_NODES).map((node) =>
    link("nodes", node.node_id, [swatch(colour(nodes.indexOf(node))), nodeName(node, nodes)]));
  return h(
    "section",
    h("div.bar.loose", h("h2", "Load"), h("div.legend", shown.length > 1 && legend),
      chips("minutes", minutes, [["2", "2 min"], ["10", "10 min"], ["30", "30 min"]])),
    h(
      "div.panels",
      panel("CPU", 1, of(`${Math.round(last(1, (node) => node.cpu_count) / (cpus || 1))}%`, `of ${number(cpus)} CPUs`), "%"),
      panel("Memory", 2, of(bytes(total("memory_used_bytes")), `of ${bytes(total("memory_limit_bytes"))}`), "%"),
      panel("Object store", 3, of(bytes(total("store_used_bytes")), `of ${bytes(total("store_capacity_bytes"))}${spilled}`), "%"),
      panel("Task rate", 4, of(number(last(4), 3), "a second")),
    ),
  );
}

function pointsOf(all, column, startMs) {
  const first = all.findIndex(([time]) => time >= startMs);
  const visible = first < 0 ? [] : all.slice(first);
  const stride = Math.ceil(visible.length / MAX_POINTS);
  const points = [];
  for (let index = 0; index < visible.length; index += stride) {
    const group = visible.slice(index, index + stride);
    if (index && group[0][0] - visible[index - 1][0] > BREAK_MS) points.push([group[0][0], null]);
    points.push([group.at(-1)[0], Math.max(...group.map((point) => point[column]))]); // Peaks stay.
  }
  return points;
}
