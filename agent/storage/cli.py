"""`gpuplane csi`. The driver is imported inside the commands, so that `--help` is quick."""

import ipaddress
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from agent.options import quiet_grpc
from agent.storage.catalog.model import Export
from agent.storage.node.options import Allocation, NodeOptions
from agent.storage.qsd.growth import Growth
from gpuplane.api.quantity import parse_quantity
from gpuplane.cli.streams import fail
from gpuplane.process.options import (
    LogFormat,
    LogFormatOption,
    LogLevel,
    LogLevelOption,
    MetricsAddressOption,
    option,
    parse_node_name,
)

if TYPE_CHECKING:
    from agent.storage.process import Site

EXAMPLES = """Examples:

sudo gpuplane csi demo --dir /var/tmp/csi-demo

gpuplane csi controller --volume-group san --socket /run/csi/controller.sock

gpuplane csi node --volume-group san --socket /run/csi/node.sock --node-name gpu-7
"""
CONTROLLER_EXAMPLES = """Examples:

gpuplane csi controller --volume-group san --socket /run/csi/controller.sock --metrics-address :8080

gpuplane csi controller --file /var/tmp/lun --socket /run/csi/controller.sock
"""
NODE_EXAMPLES = """Examples:

gpuplane csi node --volume-group san --socket /run/csi/node.sock --node-name gpu-7 --peer-address 10.0.0.7

gpuplane csi node --file /var/tmp/lun --socket /run/csi/node.sock --node-name lab-1
"""
DEMO_EXAMPLES = """Examples:

sudo gpuplane csi demo --dir /var/tmp/csi-demo
"""

STATE_DIR = Path("/var/lib/gpuplane/storage")
MAX_SOCKET_BYTES = 107
MAX_SIZE = 2**60

app = typer.Typer(
    name="csi",
    help="Thin volumes with snapshots on a shared LUN: the CSI driver. It needs root.",
    epilog=EXAMPLES,
    no_args_is_help=True,
)


def _parse_size(text: str) -> int:
    try:
        size = parse_quantity(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a size, such as 512Mi or 2Gi") from None
    if not 0 < size <= MAX_SIZE:
        raise typer.BadParameter(f"{text!r} is not between 1 byte and 1Ei")
    return int(size)


def _parse_growth(text: str) -> Growth:
    try:
        return Growth(_parse_size(text))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def _parse_socket(text: str) -> Path:
    path = Path(text.removeprefix("unix://")).absolute()
    if len(os.fsencode(path)) > MAX_SOCKET_BYTES or not str(path).isprintable():
        raise typer.BadParameter(f"a socket's path must be plain text of at most {MAX_SOCKET_BYTES} bytes")
    return path


def _parse_group(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9+_][A-Za-z0-9+_.-]{0,126}", text):
        raise typer.BadParameter(f"{text!r} is not the name of a volume group, such as san")
    return text


def _parse_ip(text: str) -> str:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not an IP address") from None
    if address.is_unspecified or address.is_multicast:
        raise typer.BadParameter(f"another node cannot reach this one at {text}")
    return str(address)


def _parse_ports(text: str) -> range:
    match = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", text)
    if not match or not 0 < int(match[1]) <= int(match[2]) <= 65535:
        raise typer.BadParameter(f"{text!r} is not a range of ports, such as 10900-10999")
    return range(int(match[1]), int(match[2]) + 1)


SocketOption = Annotated[
    Path, option("--socket", "The Unix socket to serve CSI on.", metavar="FILE", parser=_parse_socket)
]
GroupOption = Annotated[
    str | None,
    option("--volume-group", "The shared LVM volume group on the LUN.", metavar="NAME", parser=_parse_group),
]
DevicesOption = Annotated[
    list[str] | None,
    option(
        "--device",
        "LVM looks for the group only here. Repeatable. Default: on the node's own disks.",
        metavar="PATH",
    ),
]
WatchdogOption = Annotated[
    bool,
    option(
        "--no-watchdog",
        "Run although sanlock has no watchdog. A node that loses its lease can then corrupt volumes.",
    ),
]
FileOption = Annotated[
    Path | None,
    option(
        "--file",
        "Instead of a LUN, use this sparse file, and make it if need be. For trials on one machine.",
        metavar="FILE",
        dir_okay=False,
        readable=False,
    ),
]
FileSizeOption = Annotated[
    int, option("--file-size", "How much a new file can hold.", metavar="SIZE", parser=_parse_size)
]
StateDirOption = Annotated[
    Path,
    option(
        "--state-dir",
        "The node's folder for locks and sockets. Its controller and its node driver must share it.",
        metavar="DIR",
        file_okay=False,
        readable=False,
    ),
]
EnterHostOption = Annotated[
    bool, option("--enter-host", "In a Pod with hostPID: run LVM and the rest in the node's namespaces.")
]
GrowthOption = Annotated[
    Growth,
    option("--growth", "A thin volume's first room, and each step.", metavar="SIZE", parser=_parse_growth),
]


def _require_root() -> None:
    if os.geteuid() != 0:
        fail("the storage driver needs root, for block devices and mounts: run it with sudo", 2)


def _site(
    socket: Path,
    volume_group: str | None,
    devices: list[str] | None,
    no_watchdog: bool,
    file: Path | None,
    file_size: int,
    state_dir: Path,
    enter_host: bool,
) -> "Site":
    if (volume_group is None) == (file is None):
        fail("give either --volume-group or, for a trial, --file", 2)
    if file and (devices or no_watchdog):
        fail("--device and --no-watchdog go with --volume-group, not with --file", 2)
    for device in devices or ():
        if not device.startswith("/") or "," in device:
            raise typer.BadParameter(f"{device!r} is not one absolute path", param_hint="'--device'")
    _require_root()
    quiet_grpc()
    from agent.storage.process import OnFile, OnLun, Site

    place = (
        OnFile(file.absolute(), file_size)
        if file
        else OnLun(str(volume_group), tuple(map(Path, devices or ())), require_watchdog=not no_watchdog)
    )
    return Site(socket, place, state_dir.absolute(), enter_host)


@app.command(epilog=CONTROLLER_EXAMPLES)
def controller(
    socket: SocketOption,
    volume_group: GroupOption = None,
    devices: DevicesOption = None,
    no_watchdog: WatchdogOption = False,
    file: FileOption = None,
    file_size: FileSizeOption = "4Gi",  # type: ignore[assignment]
    state_dir: StateDirOption = STATE_DIR,
    enter_host: EnterHostOption = False,
    growth: GrowthOption = "1Gi",  # type: ignore[assignment]
    metrics_address: MetricsAddressOption = None,
    log_level: LogLevelOption = LogLevel.INFO,
    log_format: LogFormatOption = LogFormat.JSON,
) -> None:
    """Serve CSI's Controller service: create, snapshot, expand and delete volumes."""
    site = _site(socket, volume_group, devices, no_watchdog, file, file_size, state_dir, enter_host)
    from agent.storage.process import run, serve_controller

    run(lambda status: serve_controller(status, site, growth), metrics_address, log_level, log_format)


@app.command(epilog=NODE_EXAMPLES)
def node(
    socket: SocketOption,
    node_name: Annotated[
        str, option("--node-name", "The Node that this runs on.", metavar="NAME", parser=parse_node_name)
    ],
    volume_group: GroupOption = None,
    devices: DevicesOption = None,
    no_watchdog: WatchdogOption = False,
    file: FileOption = None,
    file_size: FileSizeOption = "4Gi",  # type: ignore[assignment]
    state_dir: StateDirOption = STATE_DIR,
    enter_host: EnterHostOption = False,
    growth: GrowthOption = "1Gi",  # type: ignore[assignment]
    allocation: Annotated[
        Allocation,
        option(
            "--allocation",
            "auto is thin where a writer that outruns its room can be paused, and full elsewhere.",
            case_sensitive=False,
        ),
    ] = Allocation.AUTO,
    export: Annotated[
        Export, option("--export", "For volumes whose StorageClass says auto.", case_sensitive=False)
    ] = Export.AUTO,
    peer_address: Annotated[
        str | None,
        option(
            "--peer-address",
            "Where a second node reaches this one. Without it, no volume here is attached to two.",
            metavar="IP",
            parser=_parse_ip,
        ),
    ] = None,
    peer_ports: Annotated[
        range,
        option(
            "--peer-ports",
            "One is open for each volume that is served to a second node.",
            metavar="FIRST-LAST",
            parser=_parse_ports,
        ),
    ] = "10900-10999",  # type: ignore[assignment]
    metrics_address: MetricsAddressOption = None,
    log_level: LogLevelOption = LogLevel.INFO,
    log_format: LogFormatOption = LogFormat.JSON,
) -> None:
    """Serve CSI's Node service: open volumes, mount them and extend them. Stopping it stops no I/O."""
    if export is Export.VHOST_USER:
        raise typer.BadParameter("only a StorageClass can ask for vhost-user", param_hint="'--export'")
    site = _site(socket, volume_group, devices, no_watchdog, file, file_size, state_dir, enter_host)
    options = NodeOptions(
        name=node_name,
        state=site.state,
        address=peer_address or "",
        ports=peer_ports,
        export=export,
        allocation=allocation,
        growth=growth,
    )
    from agent.storage.process import run, serve_node

    run(lambda status: serve_node(status, site, options), metrics_address, log_level, log_format)


@app.command(epilog=DEMO_EXAMPLES)
def demo(
    folder: Annotated[
        Path,
        typer.Option(
            "--dir",
            metavar="DIR",
            help="Where to keep a sparse file meanwhile. What is there already is left alone.",
            file_okay=False,
            readable=False,
        ),
    ],
) -> None:
    """Try the driver with no SAN: create a volume on a file, write, snapshot, restore and verify."""
    _require_root()
    quiet_grpc()
    from agent.storage.demo.run import run_demo

    raise typer.Exit(run_demo(folder))
