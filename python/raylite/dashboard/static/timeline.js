// The latest tasks and spans, with a lane for each worker. It is a canvas, since they are many.

import { change, get, href } from "./api.js";
import { colour, swatch, ticks } from "./chart.js";
import { h, hideTip, showTip } from "./dom.js";
import { clock, count, duration } from "./format.js";
import { chips, empty, gaps, heading } from "./parts.js";

const ROW_PX = 20;
const LABEL_PX = 18;
const AXIS_PX = 24;
const MAX_DEPTH = 6;
const MAX_LANES = 150;
const LEGEND_NAMES = 12;
const DOWNLOAD_EVENTS = 100_000;

const colours = new Map(); // By name. They last, so that an update changes none.
let shown = null; // {lanes, start, end, height}, with times in microseconds.
let zoom = null; // [start, end]. While it is set, the events are not updated.

export async function timeline({ parameters: { limit = "2000" }, isFirst }) {
  if (isFirst || shown?.limit !== limit) zoom = null;
  if (!zoom) {
    const answer = await get("timeline", { limit });
    if (!zoom) shown = { ...arrange(answer.events), gaps: answer.gaps, limit }; // Unless zoomed meanwhile.
  }
  const button = (text, onclick, label) => h("button", { type: "button", onclick, "aria-label": label }, text);
  const tools = [
    h("div.chips", button("+", () => scale(0.5, 0.5), "Zoom in"), button("−", () => scale(2, 0.5), "Zoom out"),
      zoom && button("Back to live", () => setZoom(null))),
    chips("limit", limit, [["2000", "latest 2,000"], ["20000", "20,000"]]),
    h("div.chips", button("Download for Perfetto", download)),
  ];
  const legend = shown.names.slice(0, LEGEND_NAMES).map((name) => h("span", swatch(colour(colours.get(name))), name));
  const note = `${count(shown.count)} tasks and spans${shown.hidden ? `, without ${shown.hidden} older workers` : ""}`;
  return [
    heading("Timeline", h("span.note", note)),
    gaps(shown),
    h("section.card", h("div.bar", tools), shown.count
      ? h("div.timeline", h("div.legend", legend), h("canvas", { role: "img", "aria-label": note, style: { height: `${shown.height}px` } }),
        h("p.note", "Drag to pan, hold Ctrl and scroll to zoom, and click a task to open it."))
      : empty("No task has run yet.")),
  ];
}

timeline.shown = () => {
  const canvas = document.querySelector("canvas");
  if (canvas && !canvas.onwheel) listen(canvas);
  if (canvas) canvas.onpointermove = (event) => move(canvas, event); // `patch` has removed it.
  draw();
};

addEventListener("resize", draw);

function arrange(events) {
  const titles = new Map();
  const byLane = new Map();
  const counts = new Map();
  let [start, end] = [Infinity, -Infinity];
  for (const event of events) {
    const key = `${event.pid}/${event.tid}`;
    if (event.name === "process_name" && event.ph === "M") titles.set(event.pid, event.args.name);
    if (event.name === "thread_name" && event.ph === "M") titles.set(key, event.args.name);
    if (event.ph !== "X") continue;
    if (!byLane.has(key)) byLane.set(key, { key, pid: event.pid, tid: event.tid, events: [], end: 0 });
    const lane = byLane.get(key);
    lane.events.push(event);
    lane.end = Math.max(lane.end, event.ts + event.dur);
    counts.set(event.name, (counts.get(event.name) ?? 0) + 1);
    [start, end] = [Math.min(start, event.ts), Math.max(end, lane.end)];
  }
  const names = [...counts.keys()].sort((a, b) => counts.get(b) - counts.get(a));
  for (const name of names) if (!colours.has(name)) colours.set(name, colours.size);
  const lanes = [...byLane.values()].sort((a, b) => b.end - a.end).slice(0, MAX_LANES);
  lanes.sort((a, b) => a.key.localeCompare(b.key, "en", { numeric: true }));
  let height = AXIS_PX;
  for (const lane of lanes) {
    lane.title = `${titles.get(lane.pid) ?? lane.pid} · ${titles.get(lane.key) ?? lane.tid}`;
    lane.top = height;
    const ends = []; // Of the last event at each depth.
    for (const event of lane.events.sort((a, b) => a.ts - b.ts || b.dur - a.dur)) {
      const free = ends.findIndex((time) => time <= event.ts + 1);
      const depth = free < 0 ? Math.min(ends.length, MAX_DEPTH - 1) : free;
      ends[depth] = event.ts + event.dur;
      event.top = height + LABEL_PX + depth * ROW_PX;
    }
    height += LABEL_PX + ends.length * ROW_PX + 4;
  }
  const total = lanes.reduce((n, lane) => n + lane.events.length, 0);
  return { lanes, names, start, end: Math.max(end, start + 10), height, count: total, hidden: byLane.size - lanes.length };
}

const range = () => zoom ?? [shown.start, shown.end];

function setZoom(value) {
  const isChange = !zoom !== !value;
  zoom = value;
  draw();
  if (isChange) change({});
}

function scale(factor, at, shift = 0) {
  if (!shown.count) return;
  const [start, end] = range();
  const span = Math.max((end - start) * factor, 10);
  if (span >= shown.end - shown.start) return setZoom(null);
  const wanted = start + (end - start) * (at + shift) - span * at;
  const first = Math.min(Math.max(wanted, shown.start), shown.end - span);
  setZoom([first, first + span]);
}

function draw() {
  const canvas = document.querySelector("canvas");
  if (!canvas) return;
  const [width, ratio] = [canvas.clientWidth, Math.min(devicePixelRatio, 16_000 / shown.height)];
  [canvas.width, canvas.height] = [width * ratio, shown.height * ratio];
  const pen = canvas.getContext("2d");
  const style = getComputedStyle(canvas);
  const paint = (name) => style.getPropertyValue(`--${name}`);
  const fills = new Map(shown.names.map((name) => [name, paint(colour(colours.get(name)))]));
  const [start, end] = range();
  const across = (time) => ((time - start) / (end - start)) * width;
  pen.scale(ratio, ratio);
  pen.font = `12px ${style.fontFamily}`;
  for (const offset of ticks(0, end - start, Math.max(width / 130, 2))) {
    pen.fillStyle = paint("line");
    pen.fillRect(Math.round(across(start + offset)), 0, 1, shown.height);
    pen.fillStyle = paint("muted");
    pen.fillText(offset ? `+${duration(offset / 1000)}` : clock(start / 1000), across(start + offset) + 5, 13);
  }
  const [muted, ink] = [paint("muted"), paint("card")];
  for (const lane of shown.lanes) {
    pen.fillStyle = muted;
    pen.fillText(lane.title, 5, lane.top + 13);
    for (const event of lane.events) {
      const [left, right] = [Math.max(across(event.ts), -2), Math.min(across(event.ts + event.dur), width + 2)];
      if (right < 0 || left > width) continue;
      pen.fillStyle = fills.get(event.name);
      pen.fillRect(left, event.top, Math.max(right - left - (right - left > 4), 1), ROW_PX - 2);
      if (right - left > 30 && pen.measureText(event.name).width < right - left - 10) {
        pen.fillStyle = ink;
        pen.fillText(event.name, Math.max(left, 0) + 5, event.top + 13);
      }
    }
  }
}

function eventAt(canvas, { offsetX, offsetY }) {
  const [start, end] = range();
  const perPixel = (end - start) / canvas.clientWidth;
  const time = start + offsetX * perPixel;
  const away = (event) => Math.max(event.ts - time, time - event.ts - event.dur, 0);
  const row = (shown.lanes.findLast((lane) => lane.top <= offsetY)?.events ?? [])
    .filter((event) => offsetY >= event.top && offsetY < event.top + ROW_PX && away(event) < 3 * perPixel);
  return row.sort((a, b) => away(a) - away(b))[0];
}

let drag = null;

function move(canvas, event) {
  if (drag && event.buttons) {
    drag.distance += Math.abs(event.clientX - drag.x);
    if (zoom) scale(1, 0, (drag.x - event.clientX) / canvas.clientWidth);
    drag.x = event.clientX;
    return hideTip();
  }
  const found = eventAt(canvas, event);
  canvas.classList.toggle("points", Boolean(found?.args?.task_id));
  if (found) showTip(event, h("b", found.name), h("div", clock(found.ts / 1000), h("span", duration(found.dur / 1000))));
  else hideTip();
}

function listen(canvas) {
  canvas.onpointerdown = (event) => void (drag = { x: event.clientX, distance: 0 });
  canvas.onpointerout = hideTip;
  canvas.onpointerup = (event) => {
    const id = drag?.distance < 4 && eventAt(canvas, event)?.args?.task_id;
    drag = null;
    if (id) location.hash = href("tasks", id);
  };
  canvas.onwheel = (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    scale(Math.exp(Math.max(Math.min(event.deltaY, 50), -50) / 100), event.offsetX / canvas.clientWidth);
  };
}

async function download({ currentTarget: button }) {
  button.disabled = true;
  try {
    const { events } = await get("timeline", { limit: DOWNLOAD_EVENTS });
    const url = URL.createObjectURL(new Blob([JSON.stringify(events)], { type: "application/json" }));
    h("a", { href: url, download: "timeline.json" }).click();
    setTimeout(() => URL.revokeObjectURL(url), 60_000);
  } catch (error) {
    alert(error.message);
  }
  button.disabled = false;
}
