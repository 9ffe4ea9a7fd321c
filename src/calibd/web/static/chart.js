// A chart as SVG. In any series, null is a gap.

import { html, rounded, svg } from "./text.js";

const RIGHT = 8;
const TOP = 6;
const PIXELS_PER_TICK = { x: 70, y: 30 };

// The range of the numbers, with a margin.
export function extent(series, margin = 0.06) {
  const values = series.flat().filter((value) => value != null);
  if (!values.length) return [0, 1];
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const padding = high > low ? high * margin - low * margin : Math.abs(high) / 10 || 1;
  return [low - padding, high + padding];
}

// About `count` round numbers, each with its label.
export function ticks([low, high], count) {
  const rawStep = (high - low) / Math.max(count, 2);
  const power = 10 ** Math.floor(Math.log10(rawStep));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rawStep * 0.8);
  const first = Math.ceil(low / step);
  const length = Math.floor(high / step) - first + 1;
  if (!(length > 0 && length < 100)) return [];
  return Array.from({ length }, (_, i) => [(first + i) * step, rounded((first + i) * step, step)]);
}

// The indices of each unbroken segment of `values`.
function splitSegments(values) {
  const segments = [[]];
  values.forEach((value, i) => (value == null ? segments.push([]) : segments.at(-1).push(i)));
  return segments.filter((segment) => segment.length);
}

export class Chart {
  // `xTicks` and `yTicks` are like `ticks`. Charts that are stacked label only the lowest x axis.
  constructor({ width, height, x, y, xTicks = ticks, yTicks = ticks, left = 58, xLabels = true }) {
    const [right, bottom] = [width - RIGHT, height - (xLabels ? 20 : 4)];
    Object.assign(this, { left, right, bottom });
    this.x = (value) => left + ((value - x[0]) / (x[1] - x[0])) * (right - left);
    this.y = (value) => {
      const fraction = (value - y[0]) / (y[1] - y[0]);
      return bottom - Math.min(Math.max(fraction || 0, 0), 1) * (bottom - TOP);
    };
    this.node = svg("svg", { width, height, role: "img" });
    for (const [value, label] of yTicks(y, height / PIXELS_PER_TICK.y)) {
      this.addHorizontalLine(value, "grid");
      this.add("text", { x: left - 6, y: this.y(value) + 4, "text-anchor": "end" }, label);
    }
    for (const [value, label] of xTicks(x, width / PIXELS_PER_TICK.x)) {
      this.addVerticalLine(value, "grid");
      const anchor = this.x(value) > right - 30 ? "end" : "middle";
      if (xLabels) this.add("text", { x: this.x(value), y: height - 5, "text-anchor": anchor }, label);
    }
  }

  add(tag, attributes, ...children) {
    this.node.append(svg(tag, attributes, ...children));
  }

  addHorizontalLine(value, kind) {
    this.add("line", { class: kind, x1: this.left, x2: this.right, y1: this.y(value), y2: this.y(value) });
  }

  addVerticalLine(value, kind) {
    this.add("line", { class: kind, x1: this.x(value), x2: this.x(value), y1: TOP, y2: this.bottom });
  }

  label(value, text) {
    const [x, nearRightEdge] = [this.x(value), this.x(value) > this.right - 140];
    const position = { x: x + (nearRightEdge ? -5 : 5), y: TOP + 10, "text-anchor": nearRightEdge ? "end" : "start" };
    this.add("text", { class: "mark", ...position }, text);
  }

  shade(from, to, kind) {
    const [x, end] = [Math.max(this.x(from), this.left), Math.min(this.x(to), this.right)];
    this.add("rect", { class: `shade ${kind}`, x, y: TOP, width: Math.max(end - x, 2), height: this.bottom - TOP });
  }

  points(indices, xs, ys) {
    return indices.map((i) => `${this.x(xs[i]).toFixed(1)},${this.y(ys[i]).toFixed(1)}`).join(" ");
  }

  // A value with a gap on both sides is a dot, since it has no line to be seen by.
  curve(xs, ys, kind = "") {
    for (const segment of splitSegments(ys)) {
      const isIsolated = segment.length === 1;
      const points = this.points(isIsolated ? [segment[0], segment[0]] : segment, xs, ys);
      this.add("polyline", { class: `curve ${kind} ${isIsolated ? "dots" : ""}`, points });
    }
  }

  dots(xs, ys) {
    const d = splitSegments(ys).flat().map((i) => `M${this.points([i], xs, ys)}h0`).join("");
    this.add("path", { class: "curve dots", d });
  }

  band(xs, lows, highs) {
    for (const segment of splitSegments(lows)) {
      const points = `${this.points(segment, xs, highs)} ${this.points([...segment].reverse(), xs, lows)}`;
      this.add("polygon", { class: "band", points });
    }
  }

  figure(title, note) {
    this.node.setAttribute("aria-label", title);
    return html("figure", {}, html("figcaption", {}, html("b", {}, title), note), this.node);
  }
}
