"""A kopf operator with one empty validating handler. Its arguments: a port, and its certificate's folder."""

import logging
import sys
from typing import Any

import kopf
import uvloop
from aiohttp import web

from gpuplane.process.options import Address
from gpuplane.process.status import serving
from simulator.live.programs import free_port
from simulator.loadtest.launching import LOOPBACK

# kopf serves nothing until it has found Pods in an API server's discovery. It asks for no more than that.
_PODS = {"name": "pods", "singularName": "pod", "kind": "Pod", "namespaced": True, "verbs": ["list", "watch"]}
_DISCOVERY = {"/api": {"versions": ["v1"]}, "/apis": {"groups": []}, "/api/v1": {"resources": [_PODS]}}


async def _discover(request: web.BaseRequest) -> web.Response:
    return web.json_response(_DISCOVERY.get(request.path, {}))


async def _admit(**_: Any) -> None:
    """A coroutine, which spares it kopf's thread pool."""


async def serve(port: int, cert_dir: str) -> None:
    api = Address(LOOPBACK, free_port())

    async def log_in(**_: Any) -> Any:
        return kopf.ConnectionInfo(server=f"http://{api}")

    kopf.on.login()(log_in)
    kopf.on.validate("v1", "pods", id="validate/pod")(_admit)
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True
    settings.posting.enabled = False
    settings.admission.server = kopf.WebhookServer(
        addr=LOOPBACK,
        host=LOOPBACK,
        port=port,
        certfile=f"{cert_dir}/tls.crt",
        pkeyfile=f"{cert_dir}/tls.key",
    )
    async with serving(_discover, api):
        await kopf.operator(settings=settings, standalone=True, clusterwide=True)


if __name__ == "__main__":
    # As with `kopf run --quiet`: no line for each review.
    logging.basicConfig(level=logging.WARNING)
    uvloop.run(serve(int(sys.argv[1]), sys.argv[2]))
