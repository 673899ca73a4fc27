// The stretch of the run that the charts show. They share it, so that they can be read against each other.

const causeEnd = (fault) => fault.endedSeconds ?? fault.atSeconds;
const faultEnd = (fault) => causeEnd(fault) + (fault.recoverySeconds ?? 0);

// From a little before the first strikes until a little after the last recovery.
function aroundFaults(faults, runEnd) {
  const from = faults.reduce((first, fault) => Math.min(first, fault.atSeconds), Infinity);
  const to = largest(faults.map(faultEnd)),
    margin = Math.max(5, (to - from) / 4);
  return [Math.max(0, from - margin), Math.min(runEnd, to + margin)];
}

class Period {
  #listeners = [];

  constructor(report) {
    const { phases, workload } = report.history;
    const end = Math.max(report.virtualSeconds, 1);
    const podsBegin = phases.find(([, name]) => name === "running Pods")?.[0] ?? end;
    this.whole = [0, end];
    this.startUp = [
      0,
      Math.min(podsBegin, Math.max(report.convergedSeconds * 1.1, report.convergedSeconds + 3)),
    ];
    if (!report.convergedSeconds) this.startUp = [0, podsBegin || end];
    const choices = new Map([
      ["Whole run", this.whole],
      ["Start-up", this.startUp],
    ]);
    if (workload && workload[1] > workload[0]) choices.set("Workloads", workload);
    if (report.faults.length) choices.set("Faults", aroundFaults(report.faults, end));
    this.range = this.whole;
    this.zoomed = h("option", { hidden: "", disabled: "" });
    this.select = h(
      "select",
      { onchange: () => this.#show(choices.get(this.select.value)) },
      [...choices.keys()].map((name) => h("option", {}, name)),
      this.zoomed,
    );
  }

  control() {
    return h("label", {}, "Charts show ", this.select);
  }

  onChange(listener) {
    this.#listeners.push(listener);
  }

  zoom(from, to) {
    from = clamp(Math.floor(from), 0, Math.max(0, Math.floor(this.whole[1]) - 1));
    to = clamp(Math.ceil(to), from + 1, Math.ceil(this.whole[1]));
    Object.assign(this.zoomed, {
      textContent: `${moment(from)} to ${moment(to)}`,
      hidden: false,
      selected: true,
    });
    this.#show([from, to]);
  }

  #show(range) {
    this.range = range;
    for (const listener of this.#listeners) listener();
  }
}
