// Who loads the API server, and when.

const COMPONENTS = {
  controller: ["controller", "blue"],
  agents: ["agents", "orange"],
  webhook: ["webhook", "red"],
  kubelets: ["kubelets", "green"],
  scheduler: ["scheduler", "purple"],
  people: ["administrator and tenants", "teal"],
  other: ["others", "grey"],
};

function apiSection({ api, history, writes, faults }, period) {
  if (!Object.keys(api).length) return seenWrites(writes.byResource);
  const rows = Object.entries(api).map(([key, load]) => ({ name: COMPONENTS[key][0], ...load }));
  const column = (title, key, withBar) => {
    const most = largest(rows.map((row) => row[key]));
    return {
      title,
      number: true,
      show: (row) => (withBar ? meter(count(row[key]), row[key] / most) : count(row[key])),
    };
  };
  const cols = [
    { title: "Component", value: (row) => row.name },
    column("Writes", "writes", true),
    column("Relists", "relists", true),
    column("Watch deliveries", "deliveries", true),
    column("Reads", "reads"),
    column("Lists", "lists"),
    column("Watches opened", "watches"),
  ];
  const options = Object.keys(api).map((key) => h("option", { value: key }, COMPONENTS[key][0]));
  const choice = h("select", {}, h("option", { value: "" }, "all components"), options);
  const rates = (title, key) => {
    const content = () => ({
      title,
      unit: `${key} per second, log scale`,
      lines: Object.entries(history.api)
        .filter(([component, curves]) =>
          choice.value ? component === choice.value : curves[key].times.length,
        )
        .map(([component, curves]) => {
          const [name, colour] = COMPONENTS[component];
          return { name, colour, curve: curves[key], area: Boolean(choice.value) };
        }),
    });
    if (!content().lines.length) return card(h("h3", {}, title), empty("None in the whole run."));
    // Start-up is a thousand times the load that follows, and would flatten it on a linear scale.
    const figure = chart({ ...content(), period, faults, valueScale: logScale, spiky: true });
    choice.addEventListener("change", () => figure.show(content()));
    return card(figure);
  };
  return [
    card(
      plainTable("Requests by component", cols, rows),
      note(
        "Refused requests and Lease renewals count. A relist is a list that the same client had made before.",
      ),
    ),
    h("div", { class: "controls" }, h("label", {}, "Peak rates of ", choice)),
    rates("Writes", "writes"),
    columns(rates("Watch deliveries", "deliveries"), rates("Relists", "relists")),
  ];
}

function seenWrites(byResource) {
  const cols = [
    { title: "Resource", value: ([resource]) => resource },
    { title: "Writes by controller and agents", number: true, value: ([, number]) => number },
  ];
  return card(
    note(
      "A real API server does not tell its clients who loads it. These are the writes that the run's watches saw.",
    ),
    plainTable("Writes by resource", cols, Object.entries(byResource)),
  );
}
