// The whole fleet over time.

function convergenceSection({ history: { gpus, queue, workload }, faults }, period) {
  const discovered = { name: "discovered", curve: gpus.discovered, colour: "grey", area: true };
  const assigned = { name: "assigned", curve: gpus.assigned, colour: "orange" };
  const faulted = { name: "faulted", curve: gpus.faulted, colour: "red", area: true };
  const busy = { name: "in use", curve: gpus.busy, colour: "blue", area: true };
  const waiting = { name: "waiting a second or more", curve: queue, colour: "purple", area: true };
  const draw = (title, unit, lines) => card(chart({ title, unit, lines, period, faults }));
  return [
    columns(
      card(chart({ title: "Start-up", unit: "GPUs", lines: [discovered, assigned], range: period.startUp })),
      draw("GPUs assigned and in use", "GPUs", workload ? [assigned, busy] : [assigned]),
    ),
    columns(
      queue.times.length > 0 && draw("Queue, all pools", "Pods", [waiting]),
      gpus.faulted.times.length > 0 && draw("Faulted GPUs", "GPUs", [faulted]),
    ),
    note(
      workload && queue.times.length === 0 && "No Pod waited for as long as a second. ",
      gpus.faulted.times.length === 0 && "No GPU was faulted at any time. ",
      "Point at a chart, or use the arrow keys, to read it. Drag across it, or press + and -, to zoom.",
    ),
  ];
}
