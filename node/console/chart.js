// Live charts of rates and depth. The cluster keeps no history, so they show what this page has seen.

import { count, fill, h, row, span } from "./dom.js";

const WINDOW_MS = 5 * 60_000;
const SHORTEST_MS = 30_000;
const RATES = { enqueued: "blue", consumed: "green", failed: "red" };
export const STATES = { waiting: "amber", ready: "blue", held: "green", expired: "red" };

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function chart(title, colours) {
  const element = h("section", { className: "chart" });
  let samples = [];
  const draw = () => {
    const now = performance.now();
    const length = Math.max(SHORTEST_MS, now - (samples[0]?.at ?? now));
    const top = Math.max(1, ...samples.flatMap(({ values }) => Object.keys(colours).map((name) => values[name])));
    const point =
      (name) =>
      ({ at, values }) =>
        `${100 - (100 * (now - at)) / length},${98 - (96 * values[name]) / top}`;
    const series = Object.entries(colours);
    const lines = series.map(([name, colour]) =>
      svg("polyline", { class: colour, points: samples.map(point(name)).join(" ") }),
    );
    const latest = (name) => (samples.length ? count(samples.at(-1).values[name]) : "–");
    fill(
      element,
      row(
        h("h2", { className: "grow" }, title),
        ...series.map(([name, colour]) => span(colour, `${name} ${latest(name)}`)),
      ),
      h("small", {}, count(top)),
      svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" }, ...lines),
      h("small", {}, span("", `${Math.round(length / 1000)} s ago`), span("", "now")),
    );
  };
  const add = (at, values) => {
    samples = [...samples.filter((sample) => at - sample.at < WINDOW_MS), { at, values }];
    draw();
  };
  draw();
  return { element, add };
}

/** Both charts, for the sum of some queues. */
export function charts() {
  const [rates, depth] = [chart("Messages a second", RATES), chart("Depth", STATES)];
  let before;
  const add = (queues) => {
    const at = performance.now();
    const sums = (names, value) =>
      Object.fromEntries(
        Object.keys(names).map((name) => [name, queues.reduce((sum, queue) => sum + value(queue, name), 0)]),
      );
    depth.add(
      at,
      sums(STATES, (queue, state) => queue.counts[state]),
    );
    // A refresh right after another would show noise.
    if (before && at - before.at < 1000) return;
    // Queue by queue, since one that is dropped takes its totals along.
    const growth = (queue, name) => Math.max(0, queue.totals[name] - (before.totals.get(queue.name)?.[name] ?? 0));
    if (before)
      rates.add(
        at,
        sums(RATES, (queue, name) => (1000 * growth(queue, name)) / (at - before.at)),
      );
    before = { at, totals: new Map(queues.map((queue) => [queue.name, queue.totals])) };
  };
  return { element: h("div", { className: "pair" }, rates.element, depth.element), add };
}
