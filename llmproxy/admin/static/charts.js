// The last minutes of traffic, as four small charts.

import { h } from "./dom.js";
import { duration, percent, rate } from "./format.js";

const WIDTH = 300;
const HEIGHT = 60;
const SHORTEST_SPAN = 60;

// The first field is the headline. `floor` keeps a quiet chart from magnifying noise.
const CHARTS = [
  { title: "Requests per second", tone: "accent", fields: ["requests_per_s"], show: rate, floor: 1 },
  {
    title: "Time to first token",
    tone: "info",
    fields: ["ttft_p50_s", "ttft_p95_s"],
    show: duration,
    floor: 0.01,
  },
  { title: "Prefix cache hit rate", tone: "good", fields: ["cache_hit_rate"], show: percent, floor: 1 },
  { title: "Errors per second", tone: "bad", fields: ["errors_per_s"], show: rate, floor: 1 },
];

export const charts = (points) => CHARTS.map((chart) => tile(chart, points));

function tile({ title, tone, fields, show, floor }, points) {
  const latest = points.at(-1) ?? {};
  const span = Math.max(SHORTEST_SPAN, points.length ? latest.time - points[0].time : 0);
  const values = points
    .flatMap((point) => fields.map((field) => point[field]))
    .filter((value) => value != null);
  const top = Math.max(floor, ...values);
  const place = (point, field) => [
    WIDTH * (1 - (latest.time - point.time) / span),
    HEIGHT - 1 - ((HEIGHT - 6) * point[field]) / top,
  ];
  const [headline, second] = fields;
  const paths = (field) => stretches(points, field, place).map((run) => draw(run, field === second));
  const viewBox = `0 0 ${WIDTH} ${HEIGHT}`;
  return h("section.card.tile", { "data-tone": tone },
    h("h2", null, title),
    h("p.figure", null,
      h("strong", null, show(latest[headline])),
      second && latest[second] != null && h("span.muted", null, `median · p95 ${show(latest[second])}`)),
    h("svg", { viewBox, preserveAspectRatio: "none", role: "img", "aria-label": title },
      h("line", { x1: 0, x2: WIDTH, y1: HEIGHT - 1, y2: HEIGHT - 1 }),
      fields.map(paths)),
    h("p.axis", null,
      h("span", null, `last ${Math.round(span / 60)} min`),
      h("span", null, values.length ? `peak ${show(Math.max(...values))}` : "no data yet")));
}

// A point with no value breaks the line: unknown is not zero.
function stretches(points, field, place) {
  const runs = [[]];
  for (const point of points) {
    if (point[field] == null) runs.push([]);
    else runs.at(-1).push(place(point, field));
  }
  return runs.filter((run) => run.length);
}

function draw(run, faint) {
  const line = `M${run.map(([x, y]) => `${x.toFixed(1)} ${y.toFixed(1)}`).join("L")}h0`;
  if (faint) return [h("path.line.faint", { d: line })];
  return [h("path.area", { d: `${line}V${HEIGHT}H${run[0][0].toFixed(1)}Z` }), h("path.line", { d: line })];
}
