"""Starts DRA's reconcilers once there is work for them, and follows what the cluster can do."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

from gpuplane.api import names
from gpuplane.api.pool import Backend, Pool
from gpuplane.controllers.context import Context
from gpuplane.controllers.dra.claims import Claims
from gpuplane.controllers.dra.classes import Classes, is_dra
from gpuplane.controllers.dra.device_class import DEVICE_CLASS
from gpuplane.controllers.dra.feature import AWAIT_FEATURE_SECONDS, CONFIRM_FEATURE_SECONDS, NO_API, probe
from gpuplane.controllers.dra.leftovers import Leftovers
from gpuplane.controllers.support import ALL_WELL
from gpuplane.kube.client import Scope
from gpuplane.kube.errors import ApiError, NotFound
from gpuplane.kube.queue import WorkQueue
from gpuplane.tasks import TaskScope

log = logging.getLogger(__name__)

RETRY_SECONDS = 5.0


class DraControllers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._classes = Classes(context)
        self._leftovers = Leftovers(context)
        self._claims = Claims(context)
        self.queues: list[WorkQueue[Any]] = [self._classes.queue, self._leftovers.queue, self._claims.queue]
        self._pool_created = asyncio.Event()
        self._watching = False
        context.support.judges[Backend.DRA] = self._classes.finding
        context.cache.pools.on_change(self._on_pool)

    def _on_pool(self, old: Pool | None, new: Pool | None) -> None:
        if is_dra(new) and not is_dra(old):
            self._pool_created.set()

    async def run(self) -> None:
        async with TaskScope() as scope:
            while True:
                self._pool_created.clear()
                try:
                    pause = await self._look(scope)
                except ApiError as error:
                    log.warning("finding out whether the cluster supports DRA pools: %s", error)
                    pause = RETRY_SECONDS
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await self._pool_created.wait()

    async def _look(self, scope: TaskScope) -> float | None:
        """Returns how long that holds; None, until there is a DRA pool."""
        if not self._classes.wanted:
            if not self._watching and await self._classes_remain():
                self._watch(scope)
            return None
        feature = await probe(self._context.client)
        self._classes.set_feature(feature)
        if not self._watching and feature != NO_API:
            self._watch(scope)
        return CONFIRM_FEATURE_SECONDS if feature == ALL_WELL else AWAIT_FEATURE_SECONDS

    async def _classes_remain(self) -> bool:
        """Their pools may have been deleted while no controller ran."""
        try:
            return bool(await self._context.client.list(DEVICE_CLASS, Scope(labels=names.POOL_LABEL)))
        except NotFound:
            return False

    def _watch(self, scope: TaskScope) -> None:
        self._watching = True
        scope.spawn(self._classes.informer.run())
        scope.spawn(self._claims.informer.run())
        self._claims.listen()
        self._leftovers.listen()
