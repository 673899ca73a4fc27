"""Starts the embedded webhook and the load generator, each a process that ends with its `with` block."""

import http.client
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
import trustme

from gpuplane.certificates.folder import write_pair
from simulator.live.programs import Program, ProgramFailed, free_port
from simulator.loadtest.cases import Target
from simulator.loadtest.cluster import Snapshot

LOOPBACK = "127.0.0.1"
START_SECONDS = 120.0


class Order(msgspec.Struct):
    pools: int
    taint_key: str
    port: int
    metrics_port: int
    cert_dir: str
    snapshot_file: str


class Embedded(NamedTuple):
    program: Program
    target: Target
    snapshot: Snapshot
    metrics_port: int


@contextmanager
def module_running(name: str, module: str, order: object, *, folder: Path) -> Iterator[Program]:
    command = [sys.executable, "-P", "-m", module, msgspec.json.encode(order).decode()]
    program = Program(name, command, folder=folder)
    try:
        yield program
    finally:
        program.kill()


def issue_certificate(folder: Path) -> str:
    """Writes tls.crt and tls.key for loopback. Returns their authority, whose key is not kept."""
    authority = trustme.CA()
    leaf = authority.issue_cert(LOOPBACK)
    write_pair(folder, certificate=leaf.cert_chain_pems[0].bytes(), key=leaf.private_key_pem.bytes())
    return authority.cert_pem.bytes().decode()


@contextmanager
def embedded_webhook(folder: Path, *, pools: int, taint_key: str) -> Iterator[Embedded]:
    """Raises `ProgramFailed` if it does not get ready."""
    authority = issue_certificate(folder / "certificates")
    order = Order(pools, taint_key, free_port(), free_port(), "certificates", "snapshot.json")
    with module_running("webhook", "simulator.loadtest.embedded", order, folder=folder) as program:
        deadline = time.monotonic() + START_SECONDS
        while not _ready(order.metrics_port):
            program.check()
            if time.monotonic() > deadline:
                raise ProgramFailed(f"the webhook did not get ready within {START_SECONDS:g} s")
            time.sleep(0.05)
        snapshot = msgspec.json.decode((folder / order.snapshot_file).read_bytes(), type=Snapshot)
        target = Target(f"https://{LOOPBACK}:{order.port}", authority, LOOPBACK)
        yield Embedded(program, target, snapshot, order.metrics_port)


def _ready(port: int) -> bool:
    try:
        with closing(http.client.HTTPConnection(LOOPBACK, port, timeout=10)) as connection:
            connection.request("GET", "/readyz")
            return connection.getresponse().status == 200
    except OSError:
        return False
