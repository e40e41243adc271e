// The pieces that pages are made of.

import { change, href } from "./api.js";
import { h } from "./dom.js";
import { plain } from "./format.js";

// Each state's words, and its colour.
const STATES = {
  PENDING_ARGS_AVAIL: ["awaits arguments", "waiting"],
  PENDING_NODE_ASSIGNMENT: ["queued", "waiting"],
  SUBMITTED_TO_WORKER: ["sent to a worker", "waiting"],
  RUNNING: ["running", "active"],
  RUNNING_IN_RAY_GET: ["blocked in get", "active"],
  FINISHED: ["finished", "good"],
  FAILED: ["failed", "bad"],
  PENDING_CREATION: ["starting", "waiting"],
  DEPENDENCIES_UNREADY: ["awaits arguments", "waiting"],
  RESTARTING: ["restarting", "waiting"],
  ALIVE: ["alive", "good"],
  DEAD: ["dead", "quiet"],
  SUCCEEDED: ["succeeded", "good"],
  CREATED: ["created", "good"],
  PENDING: ["pending", "waiting"],
  PAUSED: ["paused", "waiting"],
  TERMINATED: ["finished", "good"],
  ERROR: ["failed", "bad"],
  HEALTHY: ["healthy", "good"],
  UNHEALTHY: ["unhealthy", "bad"],
  DEPLOY_FAILED: ["failed to deploy", "bad"],
  ABANDONED: ["lost its driver", "bad"],
};

export function describe(state) {
  const [words, tone] = STATES[state.toUpperCase()] ?? [state.toLowerCase().replaceAll("_", " "), "quiet"];
  return { words, tone };
}

export function badge(state, prefix = "") {
  const { words, tone } = describe(state);
  return h("span.badge", { class: tone, title: state }, prefix + words);
}

export const link = (page, id, text, parameters) => h("a", { href: href(page, id, parameters) }, text);

/** The ids that one process makes differ only in a count, which begins halfway through. */
export const short = (id) => (id.length === 32 ? `${id.slice(0, 4)}…${id.slice(16, 22)}…` : id.slice(0, 8));

export const idLink = (page, id) => id && h("a.id", { href: href(page, id), title: id }, short(id));

export const empty = (text) => h("p.empty", text);

export const card = (title, tools, ...content) =>
  h("section.card", h("div.bar", h("h2", title), tools), content);

export const heading = (title, ...rest) => h("div.heading", h("h1", title), rest);

export const traceback = (text) => h("pre.traceback", plain(text).trimEnd());

/** A column is [title, cell(row), classes]. Those of the class "wide" are hidden on a phone. */
export function table(columns, rows, whenEmpty) {
  if (!rows.length) return empty(whenEmpty);
  const head = h("tr", columns.map(([title, , classes]) => h("th", { class: classes, scope: "col" }, title)));
  const line = (row) => h("tr", columns.map(([, cell, classes]) => h("td", { class: classes }, cell(row))));
  return h("div.scroll", h("table", h("thead", head), h("tbody", rows.map(line))));
}

export function facts(pairs) {
  const given = pairs.filter(([, value]) => value != null && value !== "" && value !== false);
  return h("dl.facts", given.map(([name, value]) => h("div", h("dt", name), h("dd", value))));
}

/** Buttons that set one parameter of the page. A choice is [value, text]. */
export function chips(name, chosen, choices) {
  const chip = ([value, text]) =>
    h("button", { type: "button", "aria-pressed": String(value === chosen), onclick: () => change({ [name]: value }) }, text);
  return h("div.chips", choices.map(chip));
}

let typing;

export function searchBox(value, placeholder) {
  const oninput = ({ target }) => {
    clearTimeout(typing);
    typing = setTimeout(() => target.isConnected && change({ search: target.value.trim(), limit: null }), 200);
  };
  return h("input", { type: "search", value, placeholder, "aria-label": placeholder, spellcheck: "false", oninput });
}

export function meter(used, total, text, warnsWhenFull = false) {
  const share = total ? Math.min(used / total, 1) : 0;
  const fill = h("i", { class: warnsWhenFull && share > 0.9 && "high", style: { width: `${(100 * share).toFixed(1)}%` } });
  return h("div.meter", h("span", text), h("div", fill));
}

/** Says which nodes are missing from an answer. It is always there, so that `patch` moves nothing. */
export const gaps = (answer) => h("div.gaps", answer.gaps.map((text) => h("p", text)));
