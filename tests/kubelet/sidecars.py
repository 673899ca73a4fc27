"""Stand-ins for Kubernetes' CSI sidecars, whose images no test can pull. The test process does their work."""

import asyncio
import os
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from agent.kubelet.wire import dra_methods
from agent.kubelet.wire import pluginregistration_pb2 as registration
from agent.rpc.server import serving
from agent.storage.csi import DRIVER
from agent.storage.csi.client import connect
from agent.storage.demo.caller import Caller
from gpuplane.api.meta import Kind
from gpuplane.kube.errors import NotFound
from testbed.node.images import busybox_image

CLAIM = Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims", dict, namespaced=True)
VOLUME = Kind("v1", "PersistentVolume", "persistentvolumes", dict, namespaced=False)
ATTACHMENT = Kind("storage.k8s.io/v1", "VolumeAttachment", "volumeattachments", dict, namespaced=False)

# It answers the liveness probe, where it is asked to, and otherwise idles.
_IDLE = """#!/bin/sh
for flag; do case $flag in --http-endpoint=*) at=${flag#*=}; httpd -p "${at#:}" -h /www;; esac; done
trap exit TERM; sleep inf & wait
"""


def idle_image(busybox, name):
    image = busybox_image(busybox, name)
    files = {**image.files, "/idle": _IDLE, "/www/healthz": "ok"}
    return image._replace(files=files, config={"Entrypoint": ["/idle"], "Env": ["PATH=/bin"]})


def registered(kubelet_dir, registrar):
    """As the `registrar` container's arguments say."""
    endpoint = dict(flag.split("=") for flag in registrar["args"])["--kubelet-registration-path"]

    async def info(*_):
        versions = ["1.0.0"]
        return registration.PluginInfo(
            type="CSIPlugin", name=DRIVER, endpoint=endpoint, supported_versions=versions
        )

    async def notified(*_):
        return registration.RegistrationStatusResponse()

    behaviours = {dra_methods.GET_INFO: info, dra_methods.NOTIFY: notified}
    return serving(kubelet_dir / "plugins_registry/lun.sock", behaviours)


class ControllerSidecars:
    def __init__(self, client, call, folder):
        self._client = client
        # Its node's half stays unused: that is the real kubelet's part.
        self.caller = Caller(call, None, "", folder)
        self.claims = {}
        self.attached = {}

    @classmethod
    @asynccontextmanager
    async def beside(cls, pod, client, kubelet_dir):
        folder = kubelet_dir / "pods" / pod["metadata"]["uid"] / "volumes/kubernetes.io~empty-dir/socket"
        # Its path is too long for a socket's.
        descriptor = os.open(folder, os.O_PATH)
        try:
            async with connect(Path(f"/proc/self/fd/{descriptor}/csi.sock")) as call:
                yield cls(client, call, folder)
        finally:
            os.close(descriptor)

    async def provision(self, name, size, **how):
        claim = self.claims[name] = await self.caller.create(name, size, **how)
        both = {
            "storageClassName": "gpuplane-lun",
            "accessModes": ["ReadWriteMany" if claim.block else "ReadWriteOnce"],
            "volumeMode": "Block" if claim.block else "Filesystem",
        }
        source = {"driver": DRIVER, "volumeHandle": claim.id} | ({} if claim.block else {"fsType": "ext4"})
        volume = {
            "capacity": {"storage": size},
            "csi": source,
            "claimRef": {"namespace": "default", "name": name},
        }
        await self._client.create(VOLUME, VOLUME.manifest(name, spec=both | volume))
        wish = {"resources": {"requests": {"storage": size}}, "volumeName": name}
        await self._client.create(CLAIM, CLAIM.manifest(name, namespace="default", spec=both | wish))
        return claim

    async def attach_and_detach(self):
        while True:
            wanted = {
                (each["spec"]["source"]["persistentVolumeName"], each["spec"]["nodeName"]): each["metadata"]
                for each in await self._client.list(ATTACHMENT)
            }
            for name, node in self.attached.keys() - wanted.keys():
                claim = self.attached[name, node]
                await self.caller.controller("controller_unpublish_volume", volume_id=claim.id, node_id=node)
                del self.attached[name, node]
            for name, node in wanted.keys() - self.attached.keys():
                await self._attach(self.claims[name], node, wanted[name, node]["name"])
                self.attached[name, node] = self.claims[name]
            await asyncio.sleep(0.2)

    async def _attach(self, claim, node, attachment):
        await self.caller.controller(
            "controller_publish_volume", volume_id=claim.id, node_id=node, volume_capability=claim.capability
        )
        with suppress(NotFound):
            await self._client.patch(
                ATTACHMENT, attachment, {"status": {"attached": True}}, subresource="status"
            )
