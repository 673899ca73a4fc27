// Every pool's figures, and the charts of the chosen one.

function poolsSection({ pools, history, faults }, period) {
  const rows = Object.entries(pools).map(([name, pool]) => ({ name, ...pool }));
  if (!rows.length) return { parts: empty("The run ended with no pools."), choose() {} };
  // The order of the table's ties, and so of the pool that is chosen first.
  rows.sort((a, b) => longerWaitFirst(a.queueWait, b.queueWait, "p95") || b.utilisation - a.utilisation);

  const wait = (title, key) => ({
    title,
    number: true,
    value: (row) => waited(row.queueWait, key),
    show: (row) => (row.queueWait.pods ? waitText(row.queueWait, key) : "–"),
  });
  const nameButton = (row) => h("button", { class: "link", onclick: () => choose(row.name) }, row.name);
  const cols = [
    { title: "Pool", wrap: "prose", value: (row) => row.name, show: nameButton },
    wait("Wait p50", "p50"),
    wait("Wait p95", "p95"),
    wait("Longest", "max"),
    { title: "Still waiting", number: true, value: (row) => row.queueWait.waiting },
    { title: "Pods", number: true, value: (row) => row.queueWait.pods },
    {
      title: "Utilisation",
      number: true,
      value: (row) => row.utilisation,
      show: (row) => meter(percent(row.utilisation), row.utilisation),
    },
    { title: "Peak", number: true, value: (row) => row.peakUsed },
    { title: "Total", number: true, value: (row) => row.total },
    { title: "Unit", value: (row) => row.unit },
    { title: "Namespace", value: (row) => row.namespace || "(cluster)" },
  ];
  const text = (row) => `${row.name} ${row.namespace} ${row.unit}`;
  const table = pagedTable({ noun: "pools", cols, rows, sortBy: "Wait p95", descending: true, text });
  const [use, queue] = [0, 1].map(() => chart({ title: "", unit: "", lines: [], period, faults }));

  function choose(name) {
    const row = rows.find((each) => each.name === name),
      curves = history.pools[name];
    table.mark(row);
    use.show({
      title: `${name}: use against total`,
      unit: `units (${row.unit})`,
      lines: [
        { name: "total", curve: curves.total, colour: "orange" },
        { name: "held by running Pods", curve: curves.used, colour: "blue", area: true },
      ],
    });
    queue.show({
      title: `${name}: queue`,
      unit: "Pods",
      lines: [{ name: "waiting a second or more", curve: curves.queue, colour: "purple", area: true }],
    });
  }

  choose(rows[0].name);
  const legend = note(
    "Choose a pool for its charts. A wait runs from a Pod's first submission to its start. ",
    "Utilisation is the mean share of the pool that was held while the workloads ran.",
  );
  return { parts: [columns(card(use), card(queue)), card(table, legend)], choose };
}
