// What the reader came for: did it pass, were the jobs served, and did the cluster survive its faults?

const SHOWN_IN_ANSWER = 5;
// Less is the time that a Pod takes to be admitted and bound, and no queue.
const QUEUED_SECONDS = 1;

function verdictSection(report, showPool) {
  return [
    banner(report),
    report.violations.length > 0 &&
      card(h("h3", { class: "bad" }, "Violations"), shortList(report.violations, 5)),
    report.expectations.some(({ met }) => !met) && card(expectationTable(report.expectations)),
    columns(jobsAnswer(report, showPool), faultsAnswer(report)),
    causes(report),
    report.history.notes.length > 0 &&
      card(h("h3", {}, "Notes on the manifests"), shortList(report.history.notes, 3)),
    tiles(report),
  ];
}

function banner({ ok, violations, expectations }) {
  const missed = expectations.filter(({ met }) => !met).length;
  // The last line of a list that was cut short counts the rest.
  const found =
    violations.length > 1000 ? "More than 1,000 violations" : plural(violations.length, "violation");
  const parts = [violations.length ? found : "No violations"];
  if (expectations.length) {
    const all = plural(expectations.length, "expectation");
    parts.push(missed ? `${count(missed)} of ${all} missed` : `${count(expectations.length)} of ${all} met`);
  }
  return h(
    "div",
    { class: `banner ${ok ? "good" : "bad"}` },
    h("strong", {}, ok ? "✓ OK" : "✕ FAILED"),
    " ",
    h("span", {}, `${parts.join("; ")}.`),
    expectations.length > 0 &&
      !missed &&
      h("details", {}, h("summary", {}, "Limits and measurements"), expectationTable(expectations)),
  );
}

function expectationTable(all) {
  const figure = (value, unit) =>
    value === null ? "never" : unit === "seconds" ? moment(value) : count(value);
  const cols = [
    { title: "Expectation", wrap: "prose", value: (row) => row.name },
    { title: "Limit", number: true, value: (row) => row.limit, show: (row) => figure(row.limit, row.unit) },
    {
      title: "Measured",
      number: true,
      value: (row) => row.measured ?? Infinity,
      show: (row) => figure(row.measured, row.unit),
    },
    {
      title: "Result",
      show: ({ met }) => h("b", { class: met ? "good" : "bad" }, met ? "✓ met" : "✕ missed"),
      value: ({ met }) => (met ? "1" : "0"),
    },
  ];
  return pagedTable({ noun: "expectations", cols, rows: all, sortBy: "Result", text: (row) => row.name });
}

const isMissed = (expectations, key) =>
  expectations.some(({ name, met }) => !met && name.split(".").includes(key));

const answer = (question, tone, text, ...rest) =>
  card(h("h2", { class: "question" }, question), h("p", { class: `answer ${tone}` }, text), rest);

function jobsAnswer({ pods, queueWait: wait, pools, expectations }, showPool) {
  const question = "Will my pools serve my jobs?",
    submitted = wait.pods + pods.denied;
  if (!submitted)
    return answer(question, "", "No Pods were submitted", note("A scenario's workloads submit them."));
  const deleted = Math.max(0, pods.created - pods.running - pods.pending - pods.succeeded - pods.failed);
  const unserved = [
    [wait.waiting, "never started"],
    [pods.failed, "failed"],
    [deleted, "deleted"],
    [pods.denied, "denied"],
  ]
    .filter(([number]) => number)
    .map(([number, fate]) => `${count(number)} ${fate}`);
  const queued = Object.entries(pools).filter(([, pool]) => pool.queueWait.max >= QUEUED_SECONDS);
  queued.sort(
    ([, { queueWait: a }], [, { queueWait: b }]) =>
      longerWaitFirst(a, b, "p95") || longerWaitFirst(a, b, "max"),
  );
  const longest = largest(queued.map(([, pool]) => waited(pool.queueWait, "p95")).filter(Number.isFinite));
  const cols = [
    {
      title: "Longest waits",
      wrap: "prose",
      show: ([name]) => h("button", { class: "link", onclick: () => showPool(name) }, name),
    },
    {
      title: "Wait p95",
      number: true,
      show: ([, { queueWait }]) => meter(waitText(queueWait, "p95"), waited(queueWait, "p95") / longest),
    },
    { title: "Utilisation", number: true, show: ([, pool]) => percent(pool.utilisation) },
    { title: "Still waiting", number: true, value: ([, pool]) => pool.queueWait.waiting },
  ];
  const late = isMissed(expectations, "queueWait");
  const served = late
    ? "Not within the limits on waiting"
    : queued.length
      ? `Yes, after waits of up to ${duration(wait.max)}`
      : "Yes, with no queue";
  return answer(
    question,
    unserved.length || late ? "warn" : "good",
    unserved.length ? `Not all: ${unserved.join(", ")}` : served,
    note(
      `${plural(submitted, "Pod")} submitted.`,
      wait.pods > 0 &&
        ` Wait: median ${waitText(wait, "p50")}, p95 ${waitText(wait, "p95")}, longest ${waitText(wait, "max")}.`,
    ),
    queued.length > 0 && plainTable("Pools that wait longest", cols, queued.slice(0, SHOWN_IN_ANSWER)),
    queued.length > SHOWN_IN_ANSWER &&
      note(`Pods waited a second or more in ${plural(queued.length, "pool")}.`),
  );
}

function faultsAnswer({ faults, pods, violations, expectations }) {
  const question = "What happens when things break?";
  if (!faults.length)
    return answer(question, "", "Nothing was broken", note("A scenario's faults say what breaks, and when."));
  const kinds = faultKinds(faults).sort((a, b) => (b.slowest > a.slowest) - (b.slowest < a.slowest));
  const stuck = faults.filter((fault) => fault.recoverySeconds === null).length;
  const scale = largest(kinds.map(({ slowest }) => slowest).filter(Number.isFinite));
  const cols = [
    { title: "Slowest to recover", value: (row) => row.kind },
    { title: "Faults", number: true, value: (row) => row.faults.length },
    { title: "Median", number: true, show: (row) => recoveryText(row.median) },
    { title: "Longest", number: true, show: (row) => meter(recoveryText(row.slowest), row.slowest / scale) },
  ];
  return answer(
    question,
    stuck || violations.length ? "bad" : isMissed(expectations, "recovery") ? "warn" : "good",
    stuck
      ? `No recovery from ${plural(stuck, "fault")}`
      : `It recovers within ${duration(kinds[0].slowest)}${violations.length ? ", with violations" : ""}`,
    note(
      `${plural(faults.length, "fault")} of ${plural(kinds.length, "kind")}. ${plural(pods.failed, "Pod")} failed.`,
    ),
    plainTable("Faults that take longest to recover from", cols, kinds.slice(0, SHOWN_IN_ANSWER)),
  );
}

function causes(report) {
  const lists = [
    ["Why Pods are pending", report.pendingPods],
    ["Why Pods failed", report.failedPods],
    ["Why Pods were denied", report.deniedPods],
    ["Why GPUs are held back", report.heldBack],
    ["Why assignments were denied", report.deniedAssignments],
  ];
  const line = ([cause, number]) => [h("b", {}, `${count(number)} × `), cause];
  return columns(
    lists
      .filter(([, counts]) => Object.keys(counts).length)
      .map(([title, counts]) => card(h("h3", {}, title), shortList(Object.entries(counts), 3, line))),
  );
}

function tiles(report) {
  const { devices, pods } = report;
  const tile = (title, figure, rest) =>
    card(h("dt", {}, title), h("dd", { class: "figure" }, figure), h("dd", { class: "note" }, rest));
  return h(
    "dl",
    { class: "tiles" },
    tile(
      "GPUs",
      count(devices),
      `${plural(report.nodes, "node")}, ${plural(Object.keys(report.pools).length, "pool")}`,
    ),
    tile(
      "Converged after",
      report.convergedSeconds ? duration(report.convergedSeconds) : "–",
      `${count(report.assignedDevices)} assigned at the end`,
    ),
    tile(
      "Most GPUs in use",
      count(report.peakGpusInUse),
      `${percent(report.peakGpusInUse / (devices || 1))} of the fleet`,
    ),
    tile("Pods succeeded", count(pods.succeeded), `${count(pods.running)} still running`),
    tile("API writes", count(report.controlPlaneWrites), "by controller and agents"),
  );
}
