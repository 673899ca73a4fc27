// What the heat map shows of each GPU: how busy it was, or its state at the end.

const BUSY_STEPS = ["never busy", "up to 20%", "to 40%", "to 60%", "to 80%", "to 100%"].map((name, n) => ({
  name,
  colour: `heat-${n}`,
}));
const STATE_STYLES = {
  Assigned: { colour: "heat-4" },
  Ready: { colour: "heat-1", glyph: "·" },
  PendingAssignment: { colour: "amber", glyph: "!" },
  Faulted: { colour: "red", crossed: true },
};
const OTHER_STATE = { colour: "heat-0", glyph: "?" };

function fleetSection({ history: { fleet, workload } }) {
  if (!fleet.state.length) return empty("The fleet has no GPUs.");
  const { faultedSeconds: faulted, busyPercent: busy } = fleet;
  const views = {
    "Time busy": {
      classes: BUSY_STEPS,
      classOf: (gpu) => Math.ceil(busy[gpu] / 20),
      crossed: (gpu) => gpu in faulted,
      hint: "Busy: the share of the workloads' time in which a container ran on it.",
    },
    "State at the end": {
      classes: fleet.states.map((name) => ({ name, ...(STATE_STYLES[name] ?? OTHER_STATE) })),
      classOf: (gpu) => fleet.state[gpu],
    },
  };
  const map = heatMap(fleet, (node, slot, gpu) =>
    [
      `${fleet.nodes[node]}, GPU ${slot}`,
      `${fleet.models[node]} at ${fleet.addresses[slot]}`,
      `${fleet.states[fleet.state[gpu]]}, ${fleet.pool[gpu] ? `pool ${fleet.pools[fleet.pool[gpu]]}` : "no pool"}`,
      busy[gpu] ? `busy ${busy[gpu]}% of the time` : "never busy",
      ...(gpu in faulted ? [`faulted for ${duration(faulted[gpu])}`] : []),
    ].join("\n"),
  );
  const choice = h(
    "select",
    { onchange: paint },
    Object.keys(views).map((name) => h("option", {}, name)),
  );
  const search = h("input", { type: "search", oninput: paint });
  const legend = h("ul", { class: "legend" }),
    hint = note(),
    found = h("span", { class: "note", role: "status" });
  if (!workload) choice.value = "State at the end";

  function paint() {
    const view = views[choice.value],
      wanted = search.value.trim().toLowerCase();
    const matches = (names) => names.map((name) => name.toLowerCase().includes(wanted));
    const [nodes, models, pools, states] = [fleet.nodes, fleet.models, fleet.pools, fleet.states].map(
      matches,
    );
    const isWanted = (gpu, node) =>
      nodes[node] || models[node] || pools[fleet.pool[gpu]] || states[fleet.state[gpu]];
    const counts = view.classes.map(() => 0);
    let gpu = 0,
      crossed = 0;
    fleet.gpus.forEach((cells, node) => {
      for (const end = gpu + cells; gpu < end; gpu++) {
        if (!isWanted(gpu, node)) continue;
        counts[view.classOf(gpu)]++;
        if (view.crossed?.(gpu)) crossed++;
      }
    });
    map.paint((gpu, node) => {
      const style = view.classes[view.classOf(gpu)];
      return {
        colour: style.colour,
        glyph: style.glyph,
        crossed: style.crossed || view.crossed?.(gpu),
        dimmed: !isWanted(gpu, node),
      };
    });
    const entry = (swatch, name, number) => h("li", {}, swatch, name, h("b", {}, count(number)));
    const cross = () => h("b", { class: "swatch bad" }, "✕");
    const swatch = ({ colour, glyph }) =>
      h("span", { class: "swatch", style: { background: `var(--${colour})` } }, glyph);
    legend.replaceChildren(
      ...view.classes.map((style, n) =>
        entry(style.crossed ? cross() : swatch(style), style.name, counts[n]),
      ),
      ...(crossed ? [entry(cross(), "faulted at some time", crossed)] : []),
    );
    found.textContent = wanted ? `${count(sum(counts))} of ${plural(gpu, "GPU")}` : "";
    hint.textContent = `A cell is a GPU, and a group a node. Point at one, or use the arrow keys. ${view.hint ?? ""}`;
  }

  paint();
  return card(
    h(
      "div",
      { class: "controls" },
      h("label", {}, "Colour by ", choice),
      h("label", {}, "Find a node, model, pool or state ", search),
      found,
    ),
    hint,
    legend,
    map,
  );
}
