"""A process with the webhook's server on an in-memory cluster. Its one argument is an `Order`, as JSON."""

import asyncio
import random
import sys
from pathlib import Path

import msgspec
import uvloop

from fakes.apiserver.admission import User
from fakes.apiserver.server import ApiServer
from gpuplane.admission.server import WebhookServer
from gpuplane.admission.tls import ServingCertificate
from gpuplane.admission.webhook import Webhook
from gpuplane.clock import Clock
from gpuplane.kube.client import Client
from gpuplane.process.logs import log_loop_error, set_up_logs
from gpuplane.process.options import Address, LogFormat, LogLevel
from gpuplane.process.status import Status, serving
from gpuplane.tasks import TaskScope, forever
from simulator.loadtest.cluster import read_snapshot
from simulator.loadtest.launching import LOOPBACK, Order
from simulator.loadtest.tenants import populate


async def serve(order: Order) -> None:
    asyncio.get_running_loop().set_exception_handler(log_loop_error)
    clock = Clock()
    server = ApiServer(clock=clock, rng=random.Random(0))
    admin, own = (Client(server.connect(User(name)), clock=clock) for name in ("admin", "webhook"))
    await populate(admin, order.pools)
    snapshot = msgspec.json.encode(await read_snapshot(admin))
    await asyncio.to_thread(Path(order.snapshot_file).write_bytes, snapshot)
    status, certificate = Status(), ServingCertificate(Path(order.cert_dir))
    webhook = WebhookServer(Webhook(client=own, taint_key=order.taint_key), certificate, status)
    async with TaskScope() as scope, serving(status.handle, Address(LOOPBACK, order.metrics_port)):
        scope.spawn(webhook.run(Address(LOOPBACK, order.port), drain_seconds=0))
        await forever()


if __name__ == "__main__":
    set_up_logs(LogLevel.INFO, LogFormat.TEXT)
    uvloop.run(serve(msgspec.json.decode(sys.argv[1], type=Order)))
