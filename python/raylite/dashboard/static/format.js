// Numbers and times as text.

import { now } from "./api.js";

export const count = (value) => value.toLocaleString("en-US");

export function number(value, digits = 4) {
  if (value == null) return "";
  if (!Number.isFinite(value)) return String(value);
  const size = Math.abs(value);
  if (size >= 1e15 || (size > 0 && size < 1e-4)) return value.toExponential(digits - 2).replace(/\.?0+e/, "e");
  return size >= 1000 ? count(Math.round(value)) : String(Number(value.toPrecision(digits)));
}

export function bytes(value) {
  if (value == null) return "";
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), 4);
  return `${number(value / 1024 ** power, 3)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(ms) {
  if (ms <= 0) return "0 ms";
  if (ms < 1) return `${number(ms * 1000, 3)} µs`;
  if (ms < 1000) return `${number(ms, 3)} ms`;
  if (ms < 60_000) return `${number(ms / 1000, 3)} s`;
  const minutes = Math.floor(ms / 60_000);
  if (minutes < 60) return `${minutes} min ${Math.floor(ms / 1000) % 60} s`;
  if (minutes < 2880) return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
  return `${Math.floor(minutes / 1440)} days`;
}

export function elapsed(startMs, endMs) {
  if (!startMs) return "";
  const ms = (endMs || now()) - startMs;
  return ms < 1 ? "< 1 ms" : duration(ms);
}

export function ago(timeMs) {
  if (!timeMs) return "";
  const seconds = Math.max(Math.round((now() - timeMs) / 1000), 0);
  if (seconds < 90) return `${seconds} s ago`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min ago`;
  return seconds < 172_800 ? `${Math.round(seconds / 3600)} h ago` : `${Math.round(seconds / 86_400)} days ago`;
}

export const clock = (timeMs) => new Date(timeMs).toLocaleTimeString("en-GB");
export const date = (timeMs) => (timeMs ? `${new Date(timeMs).toLocaleString("sv-SE")} (${ago(timeMs)})` : "");
export const plural = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const sum = (values) => values.reduce((total, value) => total + value, 0);
export const plain = (text) => text.replace(/\x1b\[[0-9;]*m/g, "");
