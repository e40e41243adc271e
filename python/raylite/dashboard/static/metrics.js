// Users' metrics, as they are now. Prometheus keeps their history.

import { get } from "./api.js";
import { h } from "./dom.js";
import { count, number } from "./format.js";
import { gaps, heading, searchBox, table } from "./parts.js";

const MAX_ROWS = 300;

const parse = (text) => Number(text.replace("inf", "Infinity"));
const tags = (row) => Object.entries(row.tags).map((pair) => pair.join("=")).join(", ");

function value(row) {
  const amount = parse(row.value);
  return row.kind === "histogram" ? `${count(amount)}, mean ${number(parse(row.sum) / amount)}` : number(amount, 6);
}

export async function metrics({ parameters: { search = "" } }) {
  const answer = await get("metrics");
  const rows = answer.rows.filter((row) => `${row.name} ${tags(row)}`.toLowerCase().includes(search.toLowerCase()));
  const columns = [
    ["Name", (row) => row.name, "name"],
    ["Tags", tags, "name"],
    ["Value", value, "number"],
    ["Kind", (row) => row.kind, "wide"],
    ["Description", (row) => row.description, "name wide"],
  ];
  const whenEmpty = search ? "No metrics match." : "What you record with raylite.util.metrics appears here.";
  return [
    heading("Metrics", h("span.note", "Prometheus finds these and the cluster's own at /metrics")),
    gaps(answer),
    h("section.card", h("div.bar", searchBox(search, "Search by name or tag")), table(columns, rows.slice(0, MAX_ROWS), whenEmpty),
      rows.length > MAX_ROWS && h("p.empty", `These are the first ${MAX_ROWS} of ${count(rows.length)}. Search to find others.`)),
  ];
}
