import { h } from "./dom.js";
import * as format from "./format.js";
import { empty } from "./widgets.js";

const [WIDTH, HEIGHT] = [1000, 100];
const GAP_AFTER_STEPS = 4;

/** Booked and used GPUs under the pool's total. A time with no samples is left blank. */
export function chart({ points, step_s, started_at }, { measured, total }) {
  if (points.length < 2) return empty("Collecting the first samples…");
  const [first, last] = [points[0].at, points.at(-1).at];
  const top = Math.max(...points.map((point) => point.total), 1);
  const x = (point) => ((WIDTH * (point.at - first)) / (last - first)).toFixed(1);
  const y = (value) => (HEIGHT * (1 - value / top)).toFixed(1);
  const paths = (name) =>
    runs(points, name, step_s).map((run) => {
      const line = `M${run.map((point) => `${x(point)},${y(point[name])}`).join("L")}`;
      const area = `${line}V${HEIGHT}H${x(run[0])}Z`;
      return h("g", { class: name }, h("path.area", { d: area }), h("path.line", { d: line }));
    });
  const reading = (point) => {
    const used = point.used === null ? "" : `, ${format.number(point.used)} used`;
    return `${format.clock(point.at)}: ${format.number(point.booked)} booked${used}`;
  };
  const strip = (point, place) => {
    const left = place ? x(points[place - 1]) : 0;
    const box = { x: left, width: (x(point) - left).toFixed(1), height: HEIGHT };
    return h("rect", box, h("title", reading(point)));
  };
  const frame = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img" };
  const coverage = measured
    ? measured < total &&
      `${format.number(measured)} of ${format.number(total)} cards report load. `
    : "No card reports its load. ";
  return h(
    "figure.chart",
    h(
      "div.y-axis",
      [top, top / 2, 0].map((value) => h("span", format.number(value))),
    ),
    h(
      "svg",
      { ...frame, "aria-label": reading(points.at(-1)) },
      h("path.grid", { d: `M0,${HEIGHT / 2}H${WIDTH}M0,${HEIGHT}H${WIDTH}` }),
      h("g", ["total", "booked", "used"].map(paths)),
      h("g", points.map(strip)),
    ),
    h(
      "div.x-axis",
      [first, (first + last) / 2, last].map((at) => h("span", format.clock(at))),
    ),
    h(
      "figcaption",
      h(
        "span.keys",
        ["booked", "used", "total"].map((name) => h("span", { class: name }, name)),
      ),
      h("span.muted", coverage, `Kept since this gateway started, ${format.moment(started_at)}.`),
    ),
  );
}

function runs(points, name, stepS) {
  const found = [];
  let previous = null;
  for (const point of points) {
    if (point[name] !== null) {
      if (!previous || point.at - previous.at > GAP_AFTER_STEPS * stepS) found.push([]);
      found.at(-1).push(point);
    }
    previous = point[name] === null ? null : point;
  }
  return found;
}
