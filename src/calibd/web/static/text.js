// Elements and wording. Text only ever enters the page as a text node, so it cannot be markup.

// Worst first, as NE 107 ranks them.
export const STATUSES = {
  failure: "Failure",
  check: "Function check",
  out_of_spec: "Out of specification",
  maintenance: "Maintenance required",
  normal: "Normal",
};

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export const html = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const byId = (id) => document.getElementById(id);

// What has not changed is left in place, so that it can be selected and copied.
export function fill(node, ...children) {
  const fresh = filled(node.cloneNode(), {}, children);
  if (!fresh.isEqualNode(node)) node.replaceChildren(...fresh.childNodes);
}

export const joined = (...parts) => parts.filter(Boolean).join(" · ");

export const formatIdentifier = (name) => name.replaceAll("_", " ");

// Rounds to the decimal position of the leading digit of `step`, or to four significant digits.
export function rounded(value, step) {
  if (!(step > 0)) return String(Number(value.toPrecision(4)));
  const exponent = Math.floor(Math.log10(step) + 1e-9);
  if (exponent >= -6 && Math.abs(value) < 1e7) return value.toFixed(Math.max(0, -exponent));
  const digits = Math.floor(Math.log10(Math.abs(value))) - exponent;
  return value ? value.toExponential(Math.min(Math.max(digits, 0), 12)) : "0";
}

// A reading's value, and how sure it is.
export function reading({ value, low, high, confidence }) {
  if (value == null) return ["–", "no number"];
  if (typeof value === "string") {
    const named = value !== "unknown" && confidence != null;
    return [value, named ? `${Math.round(100 * confidence)}% confident` : ""];
  }
  if (low == null) return [rounded(value), ""];
  const half = (high - low) / 2;
  return [rounded(value, half / 10), `± ${rounded(half, half / 10)}`];
}

const TIME = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const format = (options) => new Intl.DateTimeFormat(undefined, options).format;
export const clock = format({ ...TIME, second: "2-digit" });
export const minute = format(TIME);
export const dayAndMinute = format({ month: "short", day: "numeric", ...TIME });
const dated = format({ dateStyle: "medium", timeStyle: "short", hourCycle: "h23" });

// Both in milliseconds.
export function when(time, now) {
  return new Date(time).toDateString() === new Date(now).toDateString() ? clock(time) : dated(time);
}

export function ago(seconds) {
  if (seconds < 120) return `${Math.max(0, Math.round(seconds))} s ago`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min ago`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h ago` : `${Math.round(seconds / 86400)} days ago`;
}
