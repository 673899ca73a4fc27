"""`gpuplane controller`."""

import logging
import secrets
import socket
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from gpuplane.api import names
from gpuplane.api.selectors import LabelSelector
from gpuplane.controllers.settings import ApprovalMode, ControllerSettings, DeviceApproval
from gpuplane.process import options
from gpuplane.process.options import LogFormat, LogLevel, option
from gpuplane.process.signals import stoppable_at_once

if TYPE_CHECKING:
    from gpuplane.process.run import Process

log = logging.getLogger(__name__)

EXAMPLES = """Examples:

gpuplane controller --metrics-address :8080

gpuplane controller --kubeconfig admin.conf --approval-mode Automatic --log-format text
"""

app = typer.Typer()

_DEFAULT = ControllerSettings()


class _StrictSelector(LabelSelector, frozen=True, forbid_unknown_fields=True):
    """A mistyped key would otherwise select other GPUs than were meant."""


def _approval(mode: ApprovalMode, selector_json: str, namespaces: list[str]) -> DeviceApproval:
    selector = None
    try:
        if selector_json:
            selector = msgspec.json.decode(selector_json, type=_StrictSelector)
    except (msgspec.DecodeError, UnicodeError) as error:
        example = '{"matchLabels": {"rack": "a"}}'
        raise typer.BadParameter(
            f"{error}; give JSON such as {example}", param_hint="--approval-selector"
        ) from None
    if selector and (problem := next(selector.problems(), None)):
        raise typer.BadParameter(problem, param_hint="--approval-selector")
    if (mode is ApprovalMode.SELECTOR) != (selector is not None):
        raise typer.BadParameter("--approval-mode Selector and --approval-selector go together")
    return DeviceApproval(mode, selector, tuple(namespaces))


@app.command("controller", epilog=EXAMPLES)
@stoppable_at_once()
def controller(
    kubeconfig: options.KubeconfigOption = None,
    namespace: options.NamespaceOption = names.SYSTEM_NAMESPACE,
    metrics_address: options.MetricsAddressOption = None,
    taint_key: options.TaintKeyOption = _DEFAULT.taint_key,
    approval_mode: Annotated[
        ApprovalMode,
        option("--approval-mode", "Which GPUs a pool may take automatically.", case_sensitive=False),
    ] = _DEFAULT.device_approval.mode,
    approval_selector: Annotated[
        str, option("--approval-selector", "With Selector: a label selector.", metavar="JSON")
    ] = "",
    approval_namespace: Annotated[
        list[str] | None,
        option(
            "--approval-namespace",
            "A namespace whose GPUPools may take GPUs automatically. Repeatable.",
            metavar="NAME",
            parser=options.parse_namespace,
        ),
    ] = None,
    concurrency: Annotated[
        int, option("--concurrency", "Workers of each controller.")
    ] = _DEFAULT.concurrency,
    qps: Annotated[float, option("--qps", "The leader's requests a second.")] = _DEFAULT.qps,
    burst: Annotated[int, option("--burst", "Requests that it may make at once.")] = _DEFAULT.burst,
    lease_seconds: Annotated[int, option("--lease-seconds", "The Lease's term.")] = _DEFAULT.lease_seconds,
    log_level: options.LogLevelOption = LogLevel.INFO,
    log_format: options.LogFormatOption = LogFormat.JSON,
) -> None:
    """Run the controllers while this replica holds the Lease. Exits 1 if it loses the Lease."""
    numbers = {"concurrency": concurrency, "qps": qps, "burst": burst, "leaseSeconds": lease_seconds}
    try:
        # Through the decoder, which holds the limits.
        settings = msgspec.convert(numbers, ControllerSettings)
    except msgspec.ValidationError as error:
        problem, _, field = str(error).partition(" - at `$.")
        flag = "--" + field.rstrip("`").replace("Seconds", "-seconds")
        raise typer.BadParameter(problem.replace("`", ""), param_hint=flag) from None
    approval = _approval(approval_mode, approval_selector, approval_namespace or [])
    settings = msgspec.structs.replace(settings, device_approval=approval, taint_key=taint_key)

    from gpuplane.controllers.manager import Replica
    from gpuplane.controllers.metrics import replica_metrics
    from gpuplane.kube.leader import LeadershipLost
    from gpuplane.process.run import Failure, run_process

    async def main(process: "Process") -> None:
        # The host name alone would not tell two replicas on one machine apart.
        identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        replica = Replica(client=process.client, settings=settings, identity=identity, namespace=namespace)
        process.status.ready_unless(replica.trouble)
        process.status.collect(lambda: replica_metrics(replica))
        log.info("%s stands by for the Lease", identity, extra={"identity": identity})
        try:
            await replica.run()
        except LeadershipLost as error:
            # A new process is the one sure way to give the cache's memory back.
            raise Failure(f"no longer the leader: {error}") from None

    run_process(
        main,
        kubeconfig=kubeconfig,
        metrics_address=metrics_address,
        log_level=log_level,
        log_format=log_format,
    )
