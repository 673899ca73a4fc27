// When each fault struck, how long its cause lasted, and how long the cluster then took to be right again.

const TIMELINE = { left: 116, right: 10, track: 11, mostTracks: 4, padding: 5 };

const recoveryOf = (fault) => fault.recoverySeconds ?? Infinity;
const recoveryText = (seconds) => (Number.isFinite(seconds) ? duration(seconds) : "✕ never");
const lasted = (fault) => causeEnd(fault) - fault.atSeconds;

// In the order in which the kinds first struck.
function faultKinds(faults) {
  const kinds = new Map();
  for (const fault of [...faults].sort((a, b) => a.atSeconds - b.atSeconds)) {
    if (!kinds.has(fault.kind)) kinds.set(fault.kind, []);
    kinds.get(fault.kind).push(fault);
  }
  return [...kinds].map(([kind, own]) => {
    const times = Float64Array.from(own, recoveryOf).sort();
    return { kind, faults: own, median: times[Math.ceil(times.length / 2) - 1], slowest: times.at(-1) };
  });
}

// A lane for each kind. Faults that overlap go on separate tracks, as far as those reach.
function laneLayout(faults) {
  let top = 0;
  return faultKinds(faults).map(({ kind, faults: own }) => {
    const busyUntil = [];
    const bars = own.map((fault) => {
      let track = busyUntil.findIndex((until) => until <= fault.atSeconds);
      if (track < 0) {
        track =
          busyUntil.length < TIMELINE.mostTracks
            ? busyUntil.length
            : busyUntil.indexOf(Math.min(...busyUntil));
      }
      busyUntil[track] = Math.max(busyUntil[track] ?? 0, faultEnd(fault));
      return { fault, y: top + TIMELINE.padding + (track + 0.5) * TIMELINE.track };
    });
    const lane = { kind, bars, top, bottom: top + 2 * TIMELINE.padding + busyUntil.length * TIMELINE.track };
    top = lane.bottom;
    return lane;
  });
}

function timeline(faults, period) {
  const lanes = laneLayout(faults),
    bottom = lanes.at(-1).bottom;
  const plot = svg("svg", { class: "plot", height: bottom + TIME_AXIS_HEIGHT, role: "img" });
  plot.ariaLabel = "Timeline of the faults. The table below has the same figures.";
  const readout = h("p", { class: "readout" });
  let width = 0,
    scale = null,
    visible = [];

  function describe(time, y) {
    const distance = (bar) =>
      Math.max(
        0,
        scale.x(bar.fault.atSeconds) - scale.x(time),
        scale.x(time) - scale.x(faultEnd(bar.fault)),
      ) + (y === undefined ? 0 : 2 * Math.abs(bar.y - y));
    const nearest =
      time === null ? null : visible.reduce((a, b) => (a && distance(a) <= distance(b) ? a : b), null);
    readout.textContent = nearest ? faultSentence(nearest.fault) : "Point at a fault to name it.";
  }

  const cursor = followCursor(plot, () => scale, period, describe);

  function draw() {
    if (!width) return;
    scale = new TimeScale(period.range, TIMELINE.left, width - TIMELINE.right);
    visible = lanes
      .flatMap((lane) => lane.bars)
      .filter(({ fault }) => fault.atSeconds <= scale.to && faultEnd(fault) >= scale.from);
    const box = (from, to, y, height, least) => {
      const length = Math.max(least, scale.x(to) - scale.x(from)).toFixed(1);
      return `M${scale.x(from)} ${y - height / 2}h${length}v${height}h-${length}z`;
    };
    // One path for all the shapes of a sort, so that thousands cost no more elements than one.
    const shapes = (sort, shape) => svg("path", { class: sort, d: visible.map(shape).join("") });
    plot.replaceChildren();
    fill(plot, {}, [
      svg("path", { class: "grid", d: lanes.map((lane) => `M0 ${lane.bottom}H${scale.right}`).join("") }),
      lanes.map((lane) =>
        svg("text", { class: "lane", x: 0, y: (lane.top + lane.bottom) / 2 + 4 }, lane.kind),
      ),
      scale.axis(0, bottom),
      shapes("recovery", ({ fault, y }) =>
        fault.recoverySeconds ? box(causeEnd(fault), faultEnd(fault), y, 4, 1) : "",
      ),
      shapes("cause", ({ fault, y }) => box(fault.atSeconds, causeEnd(fault), y, 9, 2)),
      shapes("unrecovered", ({ fault, y }) =>
        fault.recoverySeconds === null ? `M${scale.x(causeEnd(fault)) - 4} ${y - 4}l8 8m0 -8l-8 8` : "",
      ),
      cursor,
    ]);
    describe(null);
  }

  const key = (sort, d, name) =>
    h(
      "li",
      {},
      svg("svg", { width: 18, height: 10, "aria-hidden": true }, svg("path", { class: sort, d })),
      name,
    );
  const legend = h(
    "ul",
    { class: "legend" },
    key("cause", "M0 0h18v9h-18z", "the cause lasts"),
    key("recovery", "M0 3h18v4h-18z", "recovering"),
    key("unrecovered", "M5 1l8 8m0 -8l-8 8", "never recovered"),
  );
  const element = h("figure", {}, plot, legend, readout);
  onWidth(element, (now) => {
    width = now;
    draw();
  });
  period.onChange(draw);
  return element;
}

function faultSentence(fault) {
  const length = lasted(fault) > 0 ? ` for ${duration(lasted(fault))}` : "";
  const outcome =
    fault.recoverySeconds === null ? "never recovered" : `recovered in ${duration(fault.recoverySeconds)}`;
  return `${fault.kind}, ${fault.target}: at ${moment(Math.round(fault.atSeconds))}${length}; ${outcome}`;
}

function faultsSection({ faults }, period) {
  if (!faults.length) return empty("This run had no faults.");
  const slowest = largest(faults.map(recoveryOf).filter(Number.isFinite));
  const zoomTo = (fault) => period.zoom(...aroundFaults([fault], Infinity));
  const when = (fault) =>
    h("button", { class: "link", onclick: () => zoomTo(fault) }, moment(Math.round(fault.atSeconds)));
  const cols = [
    { title: "At", number: true, value: (fault) => fault.atSeconds, show: when },
    { title: "Kind", value: (fault) => fault.kind },
    {
      title: "Recovery",
      number: true,
      value: recoveryOf,
      show: (fault) => meter(recoveryText(recoveryOf(fault)), recoveryOf(fault) / slowest),
    },
    {
      title: "Lasted",
      number: true,
      value: lasted,
      show: (fault) => (lasted(fault) > 0 ? duration(lasted(fault)) : "–"),
    },
    { title: "Target", wrap: "prose long", value: (fault) => fault.target },
    { title: "Detail", wrap: "prose long", value: (fault) => fault.detail },
  ];
  const text = (fault) => `${fault.kind} ${fault.target} ${fault.detail}`;
  return [
    card(timeline(faults, period)),
    card(
      pagedTable({ noun: "faults", cols, rows: faults, sortBy: "Recovery", descending: true, text }),
      note(
        "Recovery runs from when the cause was lifted until the cluster was right again. Choose a time to zoom every chart to that fault.",
      ),
    ),
  ];
}
