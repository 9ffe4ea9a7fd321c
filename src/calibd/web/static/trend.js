// The charts of results over time.

import { Chart, extent, ticks } from "./chart.js";
import { STATUSES, byId, clock, dayAndMinute, fill, html, joined, minute, reading, rounded, when } from "./text.js";

const HOUR_MS = 3_600_000;
// A line is broken at a pause this many times the usual one, and at least a minute long.
const PAUSE = { times: 5, shortest_ms: 60_000 };
const RATIO_TICKS = [[-2, "0.01"], [-1, "0.1"], [0, "1"], [1, "10"], [2, "100"], [3, "1000"]];
const RATIO_DECADES = [-2, 3];
const LONGEST_CLASS = 18;
// Time labels are wider than numbers, so they get this fraction of the ticks.
const WIDE_LABELS = 0.6;

// Each result with its x position. The latest scans are evenly spaced, as a clock may be wrong.
function positionResults(results, hours) {
  const times = results.map((result) => Date.parse(result.time));
  const pauses = times.slice(1).map((time, i) => time - times[i]);
  const medianPause = [...pauses].sort((a, b) => a - b)[pauses.length >> 1];
  const points = [];
  results.forEach((result, i) => {
    const [x, before] = [hours ? times[i] : result.seq, results[i - 1]];
    const paused = pauses[i - 1] > Math.max(PAUSE.times * medianPause, PAUSE.shortest_ms);
    if (paused || (before && before.product !== result.product)) points.push({ x });
    points.push({ x, result, time: times[i] });
  });
  return { points, step: hours ? medianPause || 0 : 1 };
}

function changes(scans, history) {
  const [marks, models] = [[], new Map()];
  scans.forEach(({ x, result: { product, model } }, i) => {
    if (model && (models.get(product) ?? model) !== model) {
      const provenance = history.find((row) => row.model === model)?.provenance;
      marks.push({ x, kind: "mark", text: provenance ? `${provenance.origin}: ${provenance.method}` : "new model" });
    } else if (i && product !== scans[i - 1].result.product) {
      marks.push({ x, kind: "cursor", text: product });
    }
    if (model) models.set(product, model);
  });
  return marks;
}

function timeAxis(scans, hours, now) {
  if (hours) {
    const zone = new Date(now).getTimezoneOffset() * 60_000;
    const xTicks = ([low, high], count) => {
      const steps = [1 / 6, 1 / 2, 1, 3, 6, 24, 48].map((stepHours) => stepHours * HOUR_MS);
      const step = steps.find((stepMs) => (high - low) / stepMs <= count * WIDE_LABELS) ?? steps.at(-1);
      const timeTicks = [];
      for (let tick = Math.ceil((low - zone) / step) * step + zone; tick <= high; tick += step) {
        timeTicks.push([tick, (hours > 24 ? dayAndMinute : minute)(tick)]);
      }
      return timeTicks;
    };
    return { x: [now - hours * HOUR_MS, now], xTicks };
  }
  const label = now - scans[0].time > 12 * HOUR_MS ? dayAndMinute : clock;
  const times = new Map(scans.map(({ x, time }) => [x, time]));
  const xTicks = (range, count) =>
    ticks(range, count * WIDE_LABELS).filter(([x]) => times.has(x)).map(([x]) => [x, label(times.get(x))]);
  return { x: [scans[0].x - 0.5, scans.at(-1).x + 0.5], xTicks };
}

function shadeStatuses(chart, points, step) {
  let first = 0;
  points.forEach(({ x, result }, i) => {
    if (points[i + 1]?.result?.status === result?.status) return;
    if (result && result.status !== "normal") chart.shade(points[first].x - step / 2, x + step / 2, result.status);
    first = i + 1;
  });
}

function numberPlot(target, column, xs, bias, height) {
  const [values, lows, highs] = ["", "_low", "_high"].map((end) => column(target + end));
  return {
    title: target,
    note: joined(lows.some((low) => low != null) && "95% interval", bias != null && `bias against the lab ${rounded(Number(bias.toPrecision(2)))}`),
    frame: { height, y: extent([values, lows, highs]) },
    draw(chart) {
      chart.band(xs, lows, highs);
      chart.curve(xs, values);
    },
  };
}

function classPlots(target, column, xs) {
  const named = column(target);
  const classes = [...new Set(named)].filter((name) => name != null).sort().reverse();
  const short = (name) => (name.length > LONGEST_CLASS ? `${name.slice(0, LONGEST_CLASS - 1)}…` : name);
  const yTicks = () => classes.map((name, i) => [i, short(name)]);
  return [
    {
      title: target,
      note: "",
      frame: { height: 40 + 20 * classes.length, y: [-0.6, classes.length], yTicks },
      draw: (chart) => chart.dots(xs, named.map((name) => (name == null ? null : classes.indexOf(name)))),
    },
    {
      title: "confidence",
      note: "",
      frame: { height: 70, y: [0, 1.05] },
      draw: (chart) => chart.curve(xs, column(`${target}_confidence`)),
    },
  ];
}

function ratioPlot(column, xs) {
  const [lowest, highest] = RATIO_DECADES;
  const decades = (ratio) => (ratio == null ? null : Math.min(Math.max(Math.log10(ratio), lowest), highest));
  const [t2, q] = ["t2", "q"].map((name) => column(name).map(decades));
  const yTicks = ([low, high]) => RATIO_TICKS.filter(([tick]) => low <= tick && tick <= high);
  return {
    title: "Q and T²",
    note: "as ratios to their limits; T² is grey",
    frame: { height: 96, y: extent([t2, q, [-1, 0.5]]), yTicks },
    draw(chart) {
      chart.curve(xs, t2, "second");
      chart.curve(xs, q);
      chart.addHorizontalLine(0, "limit");
    },
  };
}

function describe({ result, time }, targets, now) {
  const values = targets.filter((target) => result[target] != null).map((target) => {
    const [value, low, high, confidence] = ["", "_low", "_high", "_confidence"].map((end) => result[target + end]);
    return `${target} ${reading({ value, low, high, confidence }).join(" ")}`;
  });
  return joined(when(time, now), result.id, ...values, STATUSES[result.status], result.reason);
}

// `pointer` is how many pixels the mouse is from the left edge, or null.
export function showTrend(detail, now, pointer) {
  const { results, hours, targets, classifier } = detail;
  const box = byId("trend");
  if (!results.length) {
    fill(byId("trend-note"));
    fill(box, html("p", { class: "note" }, hours ? "No scan in this time." : "No scan yet."));
    return;
  }
  const { points, step } = positionResults(results, hours);
  const scans = points.filter((point) => point.result);
  const xs = points.map((point) => point.x);
  const column = (field) => points.map(({ result }) => result?.[field] ?? null);
  const plots = classifier
    ? classPlots(targets[0], column, xs)
    : targets.map((target) => numberPlot(target, column, xs, detail.lab_bias[target], targets.length > 1 ? 120 : 170));
  if (column("q").some((ratio) => ratio != null)) plots.push(ratioPlot(column, xs));

  const shared = { width: box.clientWidth, left: classifier ? 120 : 58, ...timeAxis(scans, hours, now) };
  const charts = plots.map((plot) => new Chart({ ...shared, ...plot.frame, xLabels: plot === plots.at(-1) }));
  const pointerDistance = (scan) => Math.abs(charts[0].x(scan.x) - pointer);
  const pointed = pointer == null ? null : scans.reduce((a, b) => (pointerDistance(b) < pointerDistance(a) ? b : a));
  const marks = changes(scans, detail.history);
  charts.forEach((chart, i) => {
    shadeStatuses(chart, points, step);
    plots[i].draw(chart);
    for (const { x, kind } of marks) chart.addVerticalLine(x, kind);
    if (pointed) chart.addVerticalLine(pointed.x, "cursor");
  });
  for (const { x, text } of marks) charts[0].label(x, text);
  fill(box, ...charts.map((chart, i) => chart.figure(plots[i].title, plots[i].note)));

  const all = Math.abs(results.at(-1).seq - results[0].seq) + 1;
  const count = all > results.length ? `${results.length} of ${all.toLocaleString()} scans` : `${all} scan${all > 1 ? "s" : ""}`;
  const shaded = results.some((result) => result.status !== "normal") && "shaded where not normal";
  fill(byId("trend-note"), pointed ? describe(pointed, targets, now) : joined(count, shaded));
}
