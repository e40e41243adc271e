// Line charts. The lines stretch with the page and the labels are HTML, so nothing is measured.

import { h, hideTip, showTip } from "./dom.js";

const SIZE = 1000;
const COLOURS = 8;
const TIP_LINES = 8;

export const colour = (index) => `colour${index % COLOURS}`;
export const swatch = (classes) => h("i.swatch", { class: classes });

/** Round values that span the range in about `steps` steps. */
export function ticks(low, high, steps = 4, smallestStep = 0) {
  if (!(high - low > Math.abs(high) * 1e-9)) {
    const margin = Math.abs(high) / 10 || 1;
    [low, high] = [low === 0 ? 0 : low - margin, high + margin];
  }
  const rough = Math.max(high / steps - low / steps, smallestStep);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 2.5, 5, 10].find((each) => each * power >= rough * 0.999 && (each !== 2.5 || !smallestStep));
  const first = Math.floor(low / step + 1e-9);
  const length = Math.ceil(high / step - 1e-9) - first + 1;
  return Array.from({ length }, (_, index) => (first + index) * step);
}

/**
 * A line is {name, classes, points: [[x, y], ...]}, and breaks where y is null.
 * An axis is {ticks, label(value), tip(value)}, and spans its ticks unless it has `low` and `high`.
 */
export function chart(title, lines, x, y) {
  const place = (axis) => {
    const [low, high] = [axis.low ?? axis.ticks[0], axis.high ?? axis.ticks.at(-1)];
    return (value) => (value - low) / (high - low);
  };
  const [across, up] = [place(x), place(y)];
  const percent = (share) => `${(100 * share).toFixed(2)}%`;

  function path({ points, classes }) {
    let [d, isDown] = ["", false];
    for (const [px, py] of points) {
      const at = `${(SIZE * across(px)).toFixed(1)} ${(SIZE * (1 - up(py))).toFixed(1)}`;
      if (py != null) d += isDown ? `L${at}` : `M${at}h0.01`;
      isDown = py != null;
    }
    return h("path", { d, class: points.length === 1 ? `${classes} dot` : classes });
  }

  function onpointermove(event) {
    const box = event.currentTarget.getBoundingClientRect();
    const [left, height] = [(event.clientX - box.left) / box.width, (box.bottom - event.clientY) / box.height];
    const away = (point) => Math.abs(across(point[0]) - left);
    const nearest = lines
      .map((line) => [line, line.points.reduce((a, b) => (b[1] != null && (!a || away(b) < away(a)) ? b : a), null)])
      .filter(([, point]) => point && away(point) < 0.1)
      .sort(([, a], [, b]) => Math.hypot(away(a), up(a[1]) - height) - Math.hypot(away(b), up(b[1]) - height))
      .slice(0, TIP_LINES);
    if (!nearest.length) return hideTip();
    const at = nearest[0][1][0];
    const rows = nearest.filter(([, point]) => point[0] === at).sort(([, a], [, b]) => b[1] - a[1]);
    showTip(
      event,
      h("b", (x.tip ?? x.label)(at)),
      ...rows.map(([line, point]) => h("div", swatch(line.classes), line.name, h("span", (y.tip ?? y.label)(point[1])))),
    );
  }

  return h(
    "div.chart",
    { role: "img", "aria-label": title },
    h(
      "div.plot",
      { onpointermove, onpointerleave: hideTip },
      h("div", y.ticks.map((value) => h("div.level", { style: { bottom: percent(up(value)) } }, h("span", y.label(value))))),
      h("div", x.ticks.map((value) => h("span.mark", { style: { left: percent(across(value)) } }, x.label(value)))),
      h("svg", { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none" }, lines.map(path)),
    ),
  );
}
