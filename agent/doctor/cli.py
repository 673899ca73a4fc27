"""`gpuplane doctor`."""

import json
import os
import platform
from typing import TYPE_CHECKING, Annotated

import typer

from agent import options
from agent.engines.injection import Injection
from gpuplane.cli.streams import Output, OutputOption, results

if TYPE_CHECKING:
    from rich.table import Table

    from agent.doctor.checks import Finding

EXAMPLES = """Examples:

sudo gpuplane doctor

sudo gpuplane doctor --kubelet-dir /var/lib/k0s/kubelet -o json

kubectl -n gpuplane-system exec AGENT-POD -- gpuplane doctor
"""

_STYLES = {"ok": "green", "missing": "bold red", "skipped": "dim"}

app = typer.Typer()


@app.command("doctor", epilog=EXAMPLES)
def doctor(
    hardware: options.HardwareOption = "nvml",
    kubelet_dir: options.KubeletDirOption = options.KUBELET_DIR,
    host_root: options.HostRootOption = options.HOST_ROOT,
    driver_roots: options.DriverRootsOption = None,
    injection: options.InjectionOption = Injection.ENV,
    cdi_dir: options.CdiDirOption = options.CDI_DIR,
    hami_library: options.HamiLibraryOption = None,
    hami_dir: options.HamiDirOption = options.HAMI_DIR,
    dra: Annotated[
        bool,
        typer.Option("--dra", help="Also check what DRA pools need. Implied on a node that has had one."),
    ] = False,
    output: OutputOption = Output.TABLE,
) -> None:
    """On a GPU node or in the agent's Pod: tell what is missing, and exit 1 if anything is. Read-only."""
    directory = options.kubelet_directory(kubelet_dir)
    site = options.site(platform.node(), host_root, driver_roots)
    backend = options.hardware_backend(hardware, site)
    options.quiet_grpc()

    from agent.cdi.choice import edit_source
    from agent.cdi.folder import SpecFolder
    from agent.doctor.checks import Cdi, Result, examine
    from agent.engines.hami.folder import HamiFolder

    dra = dra or os.path.lexists(directory.claims)
    cdi = Cdi(edit_source(backend, site), SpecFolder(cdi_dir)) if dra or injection is Injection.CDI else None
    hami = HamiFolder(hami_dir, library=hami_library, host_root=site.host_root) if hami_library else None
    findings = examine(backend, directory, cdi, hami, dra=dra)
    well = all(finding.result is not Result.MISSING for finding in findings)
    with results() as console:
        if output is Output.JSON:
            print(json.dumps({"ok": well, "checks": [f._asdict() for f in findings]}, indent=2), flush=True)
        else:
            console.print(_table(findings))
    if not well:
        raise typer.Exit(1)


def _table(findings: "list[Finding]") -> "Table":
    from rich.table import Column, Table
    from rich.text import Text

    columns = Column("Check", no_wrap=True), Column("Result", no_wrap=True), Column("Detail", overflow="fold")
    table = Table(*columns, box=None, pad_edge=False)
    for finding in findings:
        table.add_row(finding.check, Text(finding.result, _STYLES[finding.result]), Text(finding.message))
    return table
