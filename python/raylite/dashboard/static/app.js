// Shows the page that the address names, and keeps it fresh while somebody can see it.

import { ApiError, route, setToken, takeToken } from "./api.js";
import { run, runs } from "./data.js";
import { training, trainings } from "./train.js";
import { DETAILS, details } from "./details.js";
import { h, hideTip, patch } from "./dom.js";
import { LISTS, list } from "./lists.js";
import { logs } from "./logs.js";
import { metrics } from "./metrics.js";
import { overview } from "./overview.js";
import { serve } from "./serve.js";
import { timeline } from "./timeline.js";
import { experiment, experiments } from "./tune.js";

const EVERY_MS = 2000;
const REST_FACTOR = 5; // After a slow answer, the cluster is left alone this much longer.
const LONGEST_REST_MS = 10_000;

const main = document.querySelector("main");
const banner = document.getElementById("alert");
const live = document.getElementById("live");
let timer;
let turn = 0;
let isPaused = false;
let isFirst = true; // Nothing of this page has been shown yet.

function viewFor({ page, id }) {
  if (page === "data") return id ? run : runs;
  if (page === "train") return id ? training : trainings;
  if (page === "tune") return id ? experiment : experiments;
  if (page === "serve") return serve;
  if (id && Object.hasOwn(DETAILS, page)) return details;
  if (Object.hasOwn(LISTS, page)) return list;
  return new Map(Object.entries({ timeline, logs, metrics })).get(page) ?? overview;
}

async function refresh() {
  clearTimeout(timer);
  const [mine, began, where] = [++turn, performance.now(), route()];
  const view = viewFor(where);
  let content, failure;
  try {
    content = await view({ ...where, isFirst });
  } catch (error) {
    failure = error;
    if (!(error instanceof ApiError)) console.error(error);
  }
  if (mine !== turn) return;
  const isLockedOut = failure?.status === 401;
  banner.hidden = !failure || isLockedOut;
  banner.textContent = failure ? `${failure.message}${isFirst ? "" : " This page shows what was last known."}` : "";
  live.className = isPaused ? "quiet" : failure?.status === 0 || isLockedOut ? "bad" : "good";
  live.textContent = isPaused ? "Paused" : isLockedOut ? "Locked" : failure?.status === 0 ? "Offline" : "Live";
  main.removeAttribute("aria-busy");
  if (isLockedOut) {
    main.replaceChildren(login(failure.message !== ""));
    isFirst = true;
    return;
  }
  if (!failure) show(content, view);
  else if (isFirst) main.replaceChildren();
  if (!isPaused && !document.hidden) {
    timer = setTimeout(refresh, Math.max(EVERY_MS, Math.min(REST_FACTOR * (performance.now() - began), LONGEST_REST_MS)));
  }
}

function show(content, view) {
  if (isFirst) main.replaceChildren();
  const panes = () => [...main.querySelectorAll("pre.log")];
  const scrolledUp = panes().filter((pane) => pane.scrollHeight - pane.scrollTop - pane.clientHeight > 8);
  patch(main, h("div", content));
  for (const pane of panes()) if (!scrolledUp.includes(pane)) pane.scrollTop = pane.scrollHeight;
  if (isFirst) scrollTo(0, 0);
  isFirst = false;
  document.title = `${main.querySelector("h1")?.textContent ?? "Overview"} · raylite`;
  view.shown?.();
}

function login(wasRefused) {
  const input = h("input", { type: "password", placeholder: "Token or link", "aria-label": "Token or link", autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    const [text, inLink] = input.value.trim().split("#token=");
    setToken(inLink === undefined ? text : new URLSearchParams(`token=${inLink}`).get("token"));
    refresh();
  };
  return h(
    "form.card.login",
    { onsubmit },
    h("h1", wasRefused ? "That token is not this dashboard's" : "This dashboard needs its token"),
    h("p", "Open the link that was printed when it started. To get that again, run ", h("code", "raylite dashboard"), " on its machine."),
    h("div", input, h("button", "Log in")),
  );
}

function navigate() {
  takeToken();
  hideTip();
  isFirst = true;
  main.setAttribute("aria-busy", "true");
  const { page } = route();
  for (const tab of document.querySelectorAll("nav a")) {
    const isCurrent = tab.hash === `#/${page === "nodes" ? "" : page}`;
    tab.ariaCurrent = isCurrent ? "page" : null;
    if (isCurrent) tab.parentNode.scrollLeft = tab.offsetLeft - innerWidth / 2 + tab.offsetWidth / 2;
  }
  refresh();
}

live.onclick = () => {
  isPaused = !isPaused;
  refresh();
};
addEventListener("hashchange", navigate);
addEventListener("refresh", refresh);
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && !isPaused && !main.querySelector(".login")) refresh();
});
navigate();
