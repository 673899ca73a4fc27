// Step curves against time. Each differs in its dashes as well as its colour.

const DASHES = {
  blue: null,
  orange: "7 3",
  green: "2 2",
  purple: "10 3 2 3",
  teal: "4 4",
  grey: "2 4",
  red: "5 2 1 2",
};
const CHART = { height: 196, top: 26, left: 42, right: 10 };

const valueAt = (curve, time) => curve.values[lastUpTo(curve.times, time)] ?? 0;

// The curve's corners within the range, as [time, value].
function within(curve, [from, to]) {
  const points = [[from, valueAt(curve, from)]];
  for (let n = lastUpTo(curve.times, from) + 1; curve.times[n] <= to; n++) {
    points.push([curve.times[n], curve.values[n]]);
  }
  return points;
}

// The highest value of each of so many equal stretches. Thousands of spikes would be a solid block.
function envelope(curve, [from, to], stretches) {
  if (lastUpTo(curve.times, to) - lastUpTo(curve.times, from) <= stretches) return curve;
  const length = (to - from) / stretches;
  const times = Array.from({ length: stretches }, (_, n) => from + n * length);
  const highest = (time) => largest(within(curve, [time, time + length]).map(([, value]) => value));
  return { times, values: times.map(highest) };
}

// A chart has at most one line with an area, which tells it apart.
function stroke({ colour, area }, d) {
  return svg("path", {
    class: "curve",
    d,
    stroke: `var(--${colour})`,
    "stroke-dasharray": area ? null : DASHES[colour],
  });
}

// A triangle over the start of each fault, at most one every few pixels.
function faultMarks(faults, scale, y) {
  const shown = faults.filter(({ atSeconds }) => atSeconds >= scale.from && atSeconds <= scale.to);
  const places = new Set(shown.map(({ atSeconds }) => 3 * Math.round(scale.x(atSeconds) / 3)));
  return svg("path", {
    class: "fault-marks",
    d: [...places].map((x) => `M${x - 3} ${y - 6}h6l-3 5z`).join(""),
  });
}

// `lines` are { name, curve, colour, area }. It shows the fixed `range` if there is one, or else `period`.
// `spiky` curves are drawn by their envelope.
function chart({ title, unit, lines, period, range, faults = [], valueScale = countScale, spiky = false }) {
  const plot = svg("svg", { class: "plot", height: CHART.height, role: "img" });
  const legend = h("ul", { class: "legend" });
  const heading = h("h3");
  const element = h("figure", {}, heading, plot, legend);
  let width = 0,
    scale = null,
    curves = [],
    peaks = [];

  function describe(time) {
    const entry = (line, n) =>
      h(
        "li",
        {},
        svg("svg", { width: 24, height: 8, "aria-hidden": true }, stroke(line, "M0 4H24")),
        line.name,
        h("b", {}, amount(time === null ? peaks[n] : valueAt(curves[n], time))),
      );
    legend.ariaLive = document.activeElement === plot ? "polite" : "off";
    legend.replaceChildren(
      h("li", { class: "note" }, time === null ? "Peak:" : `At ${moment(Math.round(time * 10) / 10)}:`),
      ...lines.map(entry),
      ...(faults.length
        ? [h("li", { class: "note" }, h("span", { class: "bad" }, "▾"), "a fault begins")]
        : []),
    );
  }

  const cursor = followCursor(plot, () => scale, range ? null : period, describe);

  function draw() {
    heading.textContent = title;
    if (!width) return;
    const shown = range ?? period.range,
      bottom = CHART.height - TIME_AXIS_HEIGHT;
    scale = new TimeScale(shown, CHART.left, width - CHART.right);
    curves = lines.map(({ curve }) => (spiky ? envelope(curve, shown, Math.ceil(width / 12)) : curve));
    const points = curves.map((curve) => within(curve, shown));
    peaks = points.map((corners) => largest(corners.map(([, value]) => value)));
    const { ticks, share } = valueScale(largest(peaks));
    const y = (value) => (bottom - share(value) * (bottom - CHART.top)).toFixed(1);
    const curve = (line, n) => {
      const steps = points[n].map(([time, value]) => `H${scale.x(time)}V${y(value)}`).join("");
      const d = `M${scale.left} ${y(points[n][0][1])}${steps}H${scale.right}`;
      const area = svg("path", {
        class: "area",
        d: `${d}V${bottom}H${scale.left}z`,
        fill: `var(--${line.colour})`,
      });
      return [line.area && area, stroke(line, d)];
    };
    plot.ariaLabel = `${title}, in ${unit}. Arrow keys read out the values.`;
    plot.replaceChildren();
    fill(plot, {}, [
      svg("path", {
        class: "grid",
        d: ticks.map((tick) => `M${scale.left} ${y(tick)}H${scale.right}`).join(""),
      }),
      ticks.map((tick) =>
        svg("text", { x: scale.left - 6, y: y(tick), dy: 4, "text-anchor": "end" }, compact(tick)),
      ),
      svg("text", { x: 0, y: 11 }, unit),
      scale.axis(CHART.top, bottom),
      faultMarks(faults, scale, CHART.top),
      lines.map(curve),
      cursor,
    ]);
    describe(null);
  }

  onWidth(element, (now) => {
    width = now;
    draw();
  });
  if (!range) period.onChange(draw);
  element.show = (next) => {
    ({ title, unit, lines } = next);
    draw();
  };
  draw();
  return element;
}
