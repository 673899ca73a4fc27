"""One scenario in the simulator and on a real API server, side by side. Exits 1 if the outcomes differ.

python -m benchmarks.fidelity [NAME|FILE]
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpuplane.admission.manifests import AGENT_USER
from simulator.ledger import CONTROLLER_USER
from simulator.live.control_plane import control_plane
from simulator.live.realtime import run_in_real_time
from simulator.live.up import LocalCluster
from simulator.report import Report
from simulator.run import run_plan
from simulator.scenario import catalog
from simulator.scenario.document import Document
from simulator.scenario.plan import Plan, make_plan
from simulator.scenario.source import ScenarioError

SCENARIO = Path(__file__).with_suffix(".yaml")
OURS = "gpuplane"

AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [{"level": "Metadata", "verbs": ["create", "update", "patch", "delete", "deletecollection"]}],
}


def outcome(report: Report) -> dict[str, object]:
    pods = report.pods
    return {
        "Violations": len(report.violations),
        "Nodes / GPUs / assigned": f"{report.nodes} / {report.devices} / {report.assigned_devices}",
        "GPUs held back": sum(report.held_back.values()),
        "Assignments denied": sum(report.denied_assignments.values()),
        **{
            f"Pool {name}: total / used / peak": f"{pool.total} / {pool.used} / {pool.peak_used}"
            for name, pool in report.pools.items()
        },
        **{f"Pods {phase}": getattr(pods, phase) for phase in pods.__struct_fields__},
    }


def simulated_writes(report: Report) -> Counter[str]:
    """Without Lease renewals, which only count the seconds that a run took."""
    writes = Counter({f"{OURS}: {name}": count for name, count in report.writes.by_resource.items()})
    del writes[f"{OURS}: leases"]
    return writes + Counter({who: report.api[who].writes for who in ("kubelets", "scheduler")})


def audited_writes(events: Iterable[dict[str, Any]]) -> tuple[Counter[str], Counter[str]]:
    """All that the server was asked to write, and how many of those failed."""
    writes: Counter[str] = Counter()
    failed: Counter[str] = Counter()
    for event in events:
        if writer := _writer(event):
            writes[writer] += 1
            failed[writer] += event["responseStatus"]["code"] >= 400
    return writes, failed


def _writer(event: dict[str, Any]) -> str | None:
    target, program = event.get("objectRef", {}), event.get("userAgent", "").partition("/")[0]
    resource = target.get("resource")
    if resource == "leases":
        return None
    if event["user"]["username"] in (CONTROLLER_USER, AGENT_USER):
        return f"{OURS}: {resource}"
    # The others share the administrator's token.
    if program == "kube-scheduler":
        return "scheduler: events" if resource == "events" else "scheduler"
    if program == "kube-controller-manager":
        return "controller manager"
    if resource == "nodes" or (resource, target.get("subresource")) == ("pods", "status"):
        return "kubelets"
    return None


def on_a_real_server(plan: Plan) -> tuple[Report, list[dict[str, Any]]]:
    """With the server's audit events from the first step of the scenario on."""
    with tempfile.TemporaryDirectory(prefix="gpuplane-") as name:
        folder = Path(name)
        (folder / "audit-policy.json").write_text(json.dumps(AUDIT_POLICY))
        flags = ["--audit-policy-file=audit-policy.json", "--audit-log-path=audit.log"]
        with control_plane(folder, flags=flags) as plane:
            cluster = LocalCluster(plane, plan, say=lambda text: print(text, file=sys.stderr))
            before = (folder / "audit.log").read_bytes().count(b"\n")
            print("playing the scenario in real time", file=sys.stderr)
            report = run_in_real_time(cluster.play_through())
            # What follows the last newline may be half written.
            lines = (folder / "audit.log").read_bytes().split(b"\n")[before:-1]
    return report, [json.loads(line) for line in lines]


def compare(plan: Plan) -> bool:
    simulated = run_plan(plan)
    real, events = on_a_real_server(plan)
    here, there = outcome(simulated), outcome(real)
    outcomes = Table("Outcome", "Simulator", "Real server", "", box=box.SIMPLE_HEAD)
    for row, value in here.items():
        outcomes.add_row(
            Text(row), str(value), str(there.get(row)), "" if value == there.get(row) else "DIFFERS"
        )
    expected, (counted, failed) = simulated_writes(simulated), audited_writes(events)
    writes = Table(
        "Writes, without Leases", "Simulator", "Real server", "Of those, failed", box=box.SIMPLE_HEAD
    )
    for row in sorted({*expected, *counted}, key=lambda row: (not row.startswith(OURS), row)):
        writes.add_row(row, str(expected[row]), str(counted[row]), str(failed[row]))
    Console(width=110).print(
        outcomes, writes, *map(Text, (*simulated.violations, *real.violations)), sep="\n"
    )
    return here == there and not real.violations


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fidelity", description=__doc__.split("\n")[0])
    parser.add_argument(
        "scenario", nargs="?", default=str(SCENARIO), help="its times are real, so keep them short"
    )
    try:
        plan = make_plan(Document(catalog.locate(parser.parse_args().scenario)))
        if plan.document.scenario.faults:
            raise plan.document.error("faults", "they are injected on virtual time only")
        return 0 if compare(plan) else 1
    except ScenarioError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
