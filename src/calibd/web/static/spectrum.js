// The latest spectrum against the band of the calibration set.

import { Chart, extent } from "./chart.js";
import { byId, fill, html, joined } from "./text.js";

function figure(panel, width, height, centred) {
  const { axis, mean } = panel;
  const shown = (curve) => curve.map((value, i) => (value == null ? null : value - ((centred && mean[i]) || 0)));
  const [values, low, high] = [panel.values, panel.low, panel.high].map(shown);
  const outside = values.map((value, i) => (value != null && (value < low[i] || value > high[i]) ? value : null));
  const chart = new Chart({ width, height, x: extent([axis], 0), y: extent([values, low, high]) });
  chart.band(axis, low, high);
  chart.curve(axis, values);
  chart.curve(axis, outside, "outside");
  const band = low.length ? "band: the calibration's range" : "the model has no calibration set";
  const outlierNote = outside.some((value) => value != null) && "red is outside";
  return chart.figure(panel.quantity, joined(panel.axis_unit && `by ${panel.axis_unit}`, band, outlierNote));
}

export function showSpectrum(panels) {
  const box = byId("spectrum");
  const height = panels.length > 1 ? 120 : 190;
  const figures = panels.map((panel) => figure(panel, box.clientWidth, height, byId("centred").checked));
  fill(box, ...(figures.length ? figures : [html("p", { class: "note" }, "There is no readable spectrum to show.")]));
}
