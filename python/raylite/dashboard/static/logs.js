// The ends of logs. They follow the file for as long as they are scrolled to the bottom.

import { change, get } from "./api.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { nodeName } from "./load.js";
import { card, chips, empty, heading, link, searchBox } from "./parts.js";

const GLIMPSE_LINES = 100;
const LISTED_FILES = 2000;

async function read(which, lines, search = "") {
  try {
    const { text, is_cut } = await get("log", { ...which, lines });
    const needle = search.toLowerCase();
    const kept = needle ? text.split("\n").filter((line) => line.toLowerCase().includes(needle)).join("\n") : text;
    if (!kept) return { body: empty(text ? "No line matches." : "Nothing has been written here."), isBlank: true };
    return { body: h("pre.log", { tabindex: 0 }, kept), note: is_cut && `the end of it, up to ${count(Number(lines))} lines` };
  } catch (error) {
    if (![400, 404].includes(error.status)) throw error;
    return { body: empty(error.message) };
  }
}

export async function logCard(title, which, isOptional = false) {
  const { body, isBlank } = await read(which, GLIMPSE_LINES);
  return h("div", !(isBlank && isOptional) && card(title, link("logs", null, "Open", which), body));
}

export const workerLogs = (worker_id) => Promise.all([
  logCard("Its worker's output", { worker_id, suffix: "out" }),
  logCard("Its worker's errors", { worker_id, suffix: "err" }, true),
]);

function select(label, chosen, choices, choose) {
  const option = ([value, text]) => h("option", { value, selected: value === chosen }, text);
  return h("select", { "aria-label": label, onchange: ({ target }) => choose(target.value) }, choices.map(option));
}

async function chooser({ worker_id, submission_id, node_id, filename = "daemon.log", suffix = "out" }) {
  if (submission_id) return [`Log of job ${submission_id}`, { submission_id }, null];
  if (worker_id) {
    return [`Log of worker ${worker_id}`, { worker_id, suffix }, chips("suffix", suffix, [["out", "output"], ["err", "errors"]])];
  }
  const nodes = (await get("list/nodes", { state: "ALIVE", limit: 1000 })).rows;
  node_id ??= (nodes.find((node) => node.is_head_node) ?? nodes[0])?.node_id;
  const { files } = await get("logs", { node_id });
  const names = [...new Set([filename, ...Object.values(files).flat().slice(0, LISTED_FILES)])];
  names.sort(new Intl.Collator("en", { numeric: true }).compare);
  return ["Logs", { node_id, filename }, [
    select("Node", node_id, nodes.map((node) => [node.node_id, nodeName(node, nodes)]), (value) => change({ node_id: value, filename: null })),
    select("File", filename, names.map((name) => [name, name]), (value) => change({ filename: value })),
  ]];
}

export async function logs({ parameters }) {
  const [title, which, tools] = await chooser(parameters);
  const lines = parameters.lines ?? "500";
  const { body, note } = await read(which, lines, parameters.search);
  return [
    heading(title, h("span.note", note)),
    h("section.card.tall", h("div.bar", tools, searchBox(parameters.search, "Show only lines with…"),
      chips("lines", lines, [["500", "500 lines"], ["10000", "10,000"]])), body),
  ];
}
