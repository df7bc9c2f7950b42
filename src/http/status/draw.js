// Formats figures, and builds tables, bars and plots from them.
//
// Text enters the page only as text nodes, so no name from a client can become markup. The page's
// content security policy makes the browser refuse any other way.

const SVG = document.getElementById("logo").namespaceURI;
// Controls, and the marks that reorder or hide the text around them.
const INVISIBLE = /[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;
const PLOT = { height: 150, left: 70, right: 16, top: 8, bottom: 24, gridLines: 4 };

const visible = (text) => text.replace(INVISIBLE, (mark) => `\\u{${mark.codePointAt(0).toString(16)}}`);

function fill(element, children) {
  const nodes = children.flat().filter((child) => child !== null && child !== false);
  element.append(...nodes.map((child) => (child instanceof Node ? child : visible(String(child)))));
  return element;
}

/** `selector` is a tag with its classes, such as "span.tag.warn". */
export function html(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  return fill(element, children);
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS(SVG, tag);
  Object.entries(attributes).forEach(([key, value]) => element.setAttribute(key, value));
  return fill(element, children);
}

export function titled(element, title) {
  element.title = visible(title);
  return element;
}

function scaled(value, units) {
  let step = 0;
  for (; value >= 999.5 && step < units.length - 1; step++) value /= 1000;
  return `${value >= 100 ? Math.round(value) : Number(value.toPrecision(3))}${units[step]}`;
}

export const count = (value) => scaled(value, ["", "k", "M", "G", "T"]);
export const bytes = (value) => scaled(Math.round(value), [" B", " kB", " MB", " GB", " TB", " PB"]);
export const rate = (value) => `${bytes(value)}/s`;
export const micros = (value) => scaled(Math.round(value), [" µs", " ms", " s"]);
export const percent = (share) => `${(100 * share).toFixed(share > 0.0005 && share < 0.0995 ? 1 : 0)}%`;
export const several = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export function duration(ms) {
  const [size, unit] = [[86_400_000, "d"], [3_600_000, "h"], [60_000, "min"]].find(([size]) => ms >= 2 * size) ?? [1000, "s"];
  return `${Math.floor(ms / size)} ${unit}`;
}

export const name = (text) => titled(html("bdi.name", text), text);
export const tag = (tone, text) => html(`span.tag.${tone}`, text);
export const note = (text) => html("p.note", text);

/** Each column is [heading, the cell of a row, classes]. */
export function table(rows, columns) {
  const heading = ([text, , classes = ""]) => html(`th.${classes}`, text);
  const line = (row, index) => html("tr", columns.map(([, cell, classes = ""]) => html(`td.${classes}`, cell(row, index))));
  return html("table", html("thead", html("tr", columns.map(heading))), html("tbody", rows.map(line)));
}

/** Each part is [tone, share of the whole bar]. */
export function bar(parts) {
  const part = ([tone, share]) => {
    const element = html(`span.${tone}`);
    element.style.width = `${100 * (share || 0)}%`;
    return element;
  };
  return html("span.bar", parts.map(part));
}

/** A line through runs of [x, y], with the area under it. */
function trace(runs, floor) {
  const through = (run) => run.map(([x, y]) => `${x.toFixed(1)},${y.toFixed(1)}`).join("L");
  const area = (run) => `M${run[0][0]},${floor}L${through(run)}V${floor}Z`;
  // The step of no length makes a dot of a lone point.
  const line = (run) => `M${through(run)}h0`;
  return [svg("path", { class: "area", d: runs.map(area).join("") }), svg("path", { class: "trace", d: runs.map(line).join("") })];
}

/** The newest of up to 60 shares is at the right. */
export function sparkline(shares) {
  const points = shares.map((share, index) => [90 - 1.5 * (shares.length - 1 - index), 29 - 28 * share]);
  return svg("svg", { viewBox: "0 0 90 30", "aria-hidden": true }, trace(points.length ? [points] : [], 30));
}

/** The least round number that is at least `value`. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 2.5, 5, 10].find((factor) => power * factor >= value);
}

/** Each series is [label, tone, key of a sample]. Its line breaks where a sample's value is null. */
export function plot({ samples, series, format, width, spanMs, least }) {
  const { height, left, right, top, bottom, gridLines } = PLOT;
  const newest = samples.at(-1);
  const highest = Math.max(least, ...samples.flatMap((sample) => series.map(([, , key]) => sample[key] ?? 0)));
  const step = roundUp(highest / gridLines);
  const steps = Math.ceil(highest / step);
  const x = (ageMs) => width - right - ((width - left - right) * ageMs) / spanMs;
  const y = (value) => height - bottom - ((height - top - bottom) * value) / (step * steps);

  const grid = Array.from({ length: steps + 1 }, (_, index) => index * step).flatMap((value) => [
    svg("line", { x1: left, x2: width - right, y1: y(value), y2: y(value) }),
    svg("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, format(value)),
  ]);
  const times = [[spanMs, "start"], [spanMs / 2, "middle"], [0, "end"]].map(([ageMs, anchor]) =>
    svg("text", { x: x(ageMs), y: height - 8, "text-anchor": anchor }, ageMs ? `${ageMs / 1000} s ago` : "now"));
  const traces = series.map(([, tone, key]) => {
    const runs = [[]];
    for (const sample of samples) {
      if (sample[key] === null) runs.push([]);
      else runs.at(-1).push([x(newest.atMs - sample.atMs), y(sample[key])]);
    }
    return svg("g", { class: tone }, trace(runs.filter((run) => run.length), y(0)));
  });
  const entry = ([label, tone, key]) => html(`span.${tone}`, label, html("b", newest[key] === null ? "–" : format(newest[key])));
  return [html("p.legend", series.map(entry)), svg("svg", { "aria-hidden": true }, grid, times, traces.reverse())];
}
