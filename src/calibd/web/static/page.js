// Polls the daemon, and shows the instrument that the address names after its #.

import { showSpectrum } from "./spectrum.js";
import { STATUSES, ago, byId, clock, fill, html, joined, reading, rounded, when, formatIdentifier } from "./text.js";
import { showTrend } from "./trend.js";

const POLL_MS = 1000;
const REQUEST_TIMEOUT_MS = 5000;
const RANK = Object.keys(STATUSES);
const byName = new Intl.Collator(undefined, { numeric: true }).compare;

// Rows are kept from poll to poll, so that a click or the keyboard's focus is not lost.
const links = new Map();
let state = null;
let pointer = null;
let pollCount = 0;
let timer;

const getSelectedInstrument = () => new URLSearchParams(location.hash.slice(1)).get("instrument") ?? "";
const address = (instrument) => `#${new URLSearchParams({ instrument })}`;

function showCounts(instruments) {
  const counts = RANK.map((status) => [status, instruments.filter((item) => item.status === status).length]);
  const badge = ([status, count]) => html("span", { class: `badge ${status}` }, `${count} ${STATUSES[status].toLowerCase()}`);
  fill(byId("counts"), ...counts.filter(([, count]) => count).map(badge));
}

function showList(instruments) {
  const list = byId("instruments");
  list.parentNode.hidden = instruments.length === 1;
  const filterText = byId("filter").value.toLowerCase();
  const rows = instruments.map(({ instrument, status, readings, last_scan }) => {
    if (!links.has(instrument)) links.set(instrument, html("a", { href: address(instrument) }));
    const link = links.get(instrument);
    const values = readings.filter((item) => item.value != null).map((item) => `${item.target} ${reading(item)[0]}`);
    link.className = status;
    link.hidden = !instrument.toLowerCase().includes(filterText);
    link.setAttribute("aria-current", instrument === getSelectedInstrument());
    fill(link, html("b", {}, instrument), html("small", {}, joined(status !== "normal" && STATUSES[status], values[0]) || (last_scan ? "Normal" : "No scan yet")));
    return link;
  });
  const same = rows.length === list.children.length && rows.every((row) => row.parentNode);
  const inUse = list.matches(":hover") || list.querySelector(":focus-visible");
  const inOrder = rows.every((row, i) => row === list.children[i]);
  if (!same || !(inOrder || inUse)) list.replaceChildren(...rows);
}

function showPresent(shown, now) {
  document.title = `${shown.instrument}: ${STATUSES[shown.status]} · calibd`;
  byId("present").className = shown.status;
  byId("status").className = "badge";
  fill(byId("name"), shown.instrument);
  fill(byId("status"), STATUSES[shown.status]);
  const idle = shown.last_scan ? "Nothing to do." : "Waiting for the first scan.";
  fill(byId("advice"), shown.advice || (shown.status === "normal" ? idle : ""));
  fill(byId("facts"), joined(
    shown.last_scan && `last scan ${ago((now - Date.parse(shown.last_scan)) / 1000)}`,
    shown.product && `product ${shown.product}`,
    shown.model && `model ${shown.model}${shown.provisional ? " (provisional)" : ""}`,
    formatIdentifier(shown.stage),
  ));
  fill(byId("readings"), ...shown.readings.map((item) => {
    const [value, certainty] = reading(item);
    return html("div", {}, item.target, html("b", {}, value), html("small", {}, certainty));
  }));
}

const row = (kind, ...cells) => html("tr", { class: kind }, ...cells.map((cell) => html("td", {}, ...[cell].flat())));

const eventRow = ({ time, type, message }, now) =>
  row("", when(Date.parse(time), now), [html("b", {}, `${formatIdentifier(type)}: `), message]);

function historyRow({ model, product, state: modelState, provenance, time, who, why }, now) {
  const figures = Object.entries(provenance?.figures ?? {}).map(([name, byTarget]) => {
    const cells = Object.entries(byTarget).filter(([, value]) => value != null);
    return cells.length && `${formatIdentifier(name)}: ${cells.map(([target, value]) => `${target} ${rounded(Number(value.toPrecision(2)))}`).join(", ")}`;
  });
  return row(
    modelState,
    time == null ? "awaits approval" : when(time * 1000, now),
    [html("code", {}, model), html("small", {}, joined(product, modelState))],
    [provenance ? `${provenance.origin}: ${provenance.method}` : "its file cannot be read", html("small", {}, joined(...figures))],
    [why || (provenance?.notes ?? []).join(" "), html("small", {}, who)],
  );
}

function show() {
  if (!state) return;
  const [{ instruments, detail }, now] = [state, state.now * 1000];
  instruments.sort((a, b) => RANK.indexOf(a.status) - RANK.indexOf(b.status) || byName(a.instrument, b.instrument));
  showCounts(instruments);
  const shown = instruments.find((item) => item.instrument === state.requestedInstrument);
  byId("content").hidden = !shown;
  if (!shown) {
    if (instruments.length) location.replace(address(instruments[0].instrument));
    return;
  }
  showList(instruments);
  showPresent(shown, now);
  fill(byId("problem"), state.problem);
  byId("detail").hidden = !detail;
  if (!detail) return;
  showTrend(detail, now, pointer);
  showSpectrum(detail.spectrum);
  fill(byId("history"), ...detail.history.map((item) => historyRow(item, now)));
  fill(byId("events"), ...detail.events.map((event) => eventRow(event, now)));
}

function alarm(text) {
  fill(byId("alarm"), text);
  byId("alarm").hidden = !text;
  document.body.classList.toggle("stale", Boolean(text));
  if (text) document.title = "No answer · calibd";
}

async function poll() {
  clearTimeout(timer);
  const [pollId, requestedInstrument] = [++pollCount, getSelectedInstrument()];
  const query = new URLSearchParams({ instrument: requestedInstrument, span: byId("span").value });
  const response = await fetch(`state.json?${query}`, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) })
    .then((reply) => reply.json())
    .catch(() => null);
  if (pollId !== pollCount) return;
  timer = setTimeout(poll, POLL_MS);
  if (!response) {
    const since = state ? ` What you see is from ${when(state.now * 1000, Date.now())}, and is not live.` : "";
    alarm(`calibd is not answering.${since} Check its service.`);
    return;
  }
  state = { ...response, requestedInstrument };
  fill(byId("clock"), `updated ${clock(state.now * 1000)}`);
  show();
  alarm(state.responsive ? "" : "calibd has stopped working, and what you see is not live. Restart its service.");
}

function point(offset) {
  pointer = offset;
  if (state?.detail) showTrend(state.detail, state.now * 1000, pointer);
}

addEventListener("hashchange", poll);
addEventListener("resize", show);
document.addEventListener("visibilitychange", poll);
byId("span").addEventListener("change", poll);
byId("centred").addEventListener("change", show);
byId("filter").addEventListener("input", show);
byId("trend").addEventListener("pointermove", (event) => point(event.clientX - byId("trend").getBoundingClientRect().left));
byId("trend").addEventListener("pointerleave", () => point(null));
poll();
