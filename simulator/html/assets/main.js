// Fills the page's sections from the report that it holds.

function showReport(report) {
  const add = (selector, ...parts) => fill(document.querySelector(selector), {}, parts);
  const period = new Period(report),
    pools = poolsSection(report, period);
  const showPool = (name) => {
    pools.choose(name);
    document.querySelector("#pools").scrollIntoView();
    document.querySelector("#pools .plot").focus({ preventScroll: true });
  };
  const { description } = report.history,
    length = duration(report.virtualSeconds);
  add("header", description && h("p", { class: "note" }, description));
  add(".bar", period.control());
  add("#verdict", verdictSection(report, showPool));
  add("#convergence", convergenceSection(report, period));
  add("#pools", pools.parts);
  add("#fleet", fleetSection(report));
  add("#api", apiSection(report, period));
  add("#faults", faultsSection(report, period));
  add(
    "footer",
    Object.keys(report.api).length
      ? `${length} simulated in ${duration(report.wallSeconds)}. Digest ${report.digest}`
      : `${length} in a real cluster. The simulator's own timers were up to ${duration(report.lagSeconds)} late.`,
  );
}

showReport(JSON.parse(document.querySelector("#report").textContent));
