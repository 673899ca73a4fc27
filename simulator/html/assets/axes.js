// Scales, ticks and the cursor of anything that is drawn against time.

const TIME_STEPS = [
  0.1,
  0.2,
  0.5,
  1,
  2,
  5,
  10,
  15,
  30,
  60,
  120,
  300,
  600,
  900,
  1800,
  3600,
  7200,
  10800,
  21600,
  43200,
  ...[1, 2, 5, 10, 20, 50, 100, 200, 500].map((days) => days * 86400),
];
const TIME_AXIS_HEIGHT = 36;

class TimeScale {
  constructor([from, to], left, right) {
    Object.assign(this, { from, to, left, right });
  }

  x(time) {
    const share = (clamp(time, this.from, this.to) - this.from) / (this.to - this.from);
    return Math.round(10 * (this.left + share * (this.right - this.left))) / 10;
  }

  time(x) {
    return this.from + clamp((x - this.left) / (this.right - this.left), 0, 1) * (this.to - this.from);
  }

  axis(top, bottom) {
    const ticksOf = (step) => {
      const ticks = [];
      for (let n = Math.ceil(this.from / step); n * step <= this.to; n++) ticks.push(n * step);
      return ticks;
    };
    const fits = (step) => {
      const room = (step / (this.to - this.from)) * (this.right - this.left);
      return room >= 52 && room >= 16 + 7 * largest(ticksOf(step).map((tick) => moment(tick).length));
    };
    const ticks = ticksOf(TIME_STEPS.find(fits) ?? TIME_STEPS.at(-1));
    const label = (tick) => {
      const anchor = this.x(tick) + 3.5 * moment(tick).length > this.right + 8 ? "end" : "middle";
      return svg("text", { x: this.x(tick), y: bottom + 16, "text-anchor": anchor }, moment(tick));
    };
    return [
      svg("path", {
        class: "grid",
        d: ticks.map((tick) => `M${this.x(tick)} ${top}V${bottom + 4}`).join(""),
      }),
      ticks.map(label),
      svg("text", { x: this.right, y: bottom + 32, "text-anchor": "end" }, "time since the run began"),
    ];
  }
}

// A value scale has `ticks` from zero to at least `most`, and gives a value's `share` of the height.
function countScale(most) {
  const rough = Math.max(1, most / 4),
    power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const ticks = Array.from({ length: Math.ceil((most || 1) / step) + 1 }, (_, n) => n * step);
  return { ticks, share: (value) => value / ticks.at(-1) };
}

// Linear up to 1, so that it has a zero.
function logScale(most) {
  const level = (value) => (value <= 1 ? value : 1 + Math.log10(value));
  const top = Math.ceil(level(most || 1));
  return {
    ticks: [0, ...Array.from({ length: top }, (_, n) => 10 ** n)],
    share: (value) => level(value) / top,
  };
}

// Pointing, or the arrow keys, call `point(time, y)`, with no time on leaving. A drag, + and - zoom `period`.
function followCursor(plot, scaleOf, period, point) {
  const line = svg("line", { class: "cursor", y2: "100%", visibility: "hidden" });
  const selection = svg("rect", { class: "selection", height: "100%" });
  let x = null,
    dragged = null;
  const move = (to, y) => {
    const scale = scaleOf();
    if (!scale) return;
    x = to === null ? null : clamp(to, scale.left, scale.right);
    if (x === null) dragged = null;
    fill(line, { x1: x ?? 0, x2: x ?? 0, visibility: x === null ? "hidden" : "visible" }, []);
    fill(
      selection,
      dragged === null ? { width: 0 } : { x: Math.min(x, dragged), width: Math.abs(x - dragged) },
      [],
    );
    point(x === null ? null : scale.time(x), y);
  };
  const onPointer = (event) => {
    const box = plot.getBoundingClientRect();
    move(event.clientX - box.left, event.clientY - box.top);
  };
  fill(
    plot,
    {
      tabindex: 0,
      onpointermove: onPointer,
      onpointerdown: (event) => {
        onPointer(event);
        if (period && event.button === 0) dragged = x;
        plot.setPointerCapture(event.pointerId);
      },
      onpointerup: () => {
        const ends = dragged === null ? [x, x] : [Math.min(x, dragged), Math.max(x, dragged)];
        dragged = null;
        if (ends[1] - ends[0] > 6) period.zoom(...ends.map((end) => scaleOf().time(end)));
        move(x);
      },
      // A finger leaves as soon as it has tapped.
      onpointerleave: (event) => event.pointerType === "mouse" && move(null),
      onpointercancel: () => move(null),
      onblur: () => move(null),
      onkeydown: (event) => {
        const scale = scaleOf();
        if (!scale || event.ctrlKey || event.metaKey || event.altKey) return;
        const at = x ?? scale.left,
          step = (scale.right - scale.left) / 50;
        const to = { ArrowLeft: at - step, ArrowRight: at + step, Home: scale.left, End: scale.right }[
          event.key
        ];
        const factor = period && { "+": 0.5, "=": 0.5, "-": 2 }[event.key],
          time = scale.time(at);
        if (factor) period.zoom(time - (time - scale.from) * factor, time + (scale.to - time) * factor);
        else if (to === undefined) return;
        event.preventDefault();
        move(to ?? at);
      },
    },
    [],
  );
  return [selection, line];
}
