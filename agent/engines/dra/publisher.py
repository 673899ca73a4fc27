"""Keeps the node's ResourceSlices as they are wanted. It watches them only while there are any."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import aclosing, suppress

from agent.debounce import Debouncer
from agent.engines.dra.slices import BOOT_ID, SLICE, Chunks, Slice, SlicePool, SliceSpec, slice_name
from agent.engines.dra.units import UnitKey
from gpuplane.api.core import NODE
from gpuplane.api.dra import DRIVER
from gpuplane.api.meta import Object
from gpuplane.kube.client import Client, Scope
from gpuplane.kube.errors import ApiError, Conflict, Invalid, NotFound
from gpuplane.kube.informer import Informer
from gpuplane.kube.pacing import backoff
from gpuplane.tasks import TaskScope

log = logging.getLogger(__name__)

# How long an earlier agent's slices stay for this one to want them again, so that a restart writes nothing.
INHERITED_SECONDS = 10.0
# After this long without a first list, ask why.
LIST_SECONDS = 2.0
# So many failures in a row are worth a condition, whatever they are.
PATIENCE = 5
# The most slices that a node can have go out in one burst. The rate bounds a quarrel with another writer.
WRITES_PER_SECOND, WRITE_BURST = 5, 64

_NODE = NODE.view(Object)
_REFUSALS = 400, 401, 403, 404, 422


class Publisher:
    def __init__(
        self,
        client: Client,
        node: str,
        *,
        scope: TaskScope,
        boot_id: Callable[[], str],
        on_found: Callable[[Iterable[Slice]], None],
        on_round: Callable[[], None],
    ) -> None:
        """`on_found` gets an earlier agent's slices. `on_round` follows each attempt to write ours."""
        # Why they cannot be stored, if so.
        self.trouble: ApiError | None = None
        self._has_listed = False
        # Set once the slices have been listed, or it is known that they cannot be.
        self.looked = asyncio.Event()
        self._client = client.limited(WRITES_PER_SECOND, WRITE_BURST)
        self._node = node
        self._mine = Scope(fields=f"spec.nodeName={node},spec.driver={DRIVER}")
        self._scope = scope
        self._boot_id = boot_id
        self._on_found = on_found
        self._on_round = on_round
        self._wanted: Mapping[str, Chunks] = {}
        self._may_add = False
        self._ever_wanted: dict[str, None] = {}
        self._inherited_until = asyncio.get_running_loop().time() + INHERITED_SECONDS
        self._due = Debouncer(quiet=0.05, at_most=0.5)
        self._informer: Informer[Slice] | None = None
        # The UIDs of the slices that we have deleted, until the watch says so.
        self._deleted: dict[str, None] = {}
        # The pools in which a creation got no clear answer, until the server has been asked.
        self._unconfirmed: dict[str, None] = {}
        self._writing = False
        self._rounds = asyncio.Event()
        self._task: asyncio.Task[object] | None = scope.spawn(self._run())

    def want(self, pools: Mapping[str, Chunks], *, may_add: bool) -> None:
        """Unless it `may_add`, a pool is written only if something has to go from it."""
        self._wanted, self._may_add = pools, may_add
        self._ever_wanted.update(dict.fromkeys(pools))
        self._due.poke()
        if pools and self._task is None:
            self._task = self._scope.spawn(self._run())

    @property
    def may_have_listed(self) -> bool:
        """Whether the scheduler may have seen a slice since this agent began, or is about to see one."""
        return self._has_listed or (self._writing and bool(self._informer and self._informer.synced))

    def has_stored(self, pool: str) -> bool:
        """As it is wanted now."""
        stored = self._stored().get(pool, {})
        return (
            pool in self._wanted and not self._plan(pool, stored) and len(stored) == len(self._wanted[pool])
        )

    async def unlisted(self, keys: Collection[UnitKey]) -> None:
        """Returns once no stored slice has any of them. `keys` may shrink meanwhile."""
        while self._writing or self._may_list(keys):
            await self._rounds.wait()

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    def _may_list(self, keys: Collection[UnitKey]) -> bool:
        return any(key.pool in self._unconfirmed for key in keys) or any(
            UnitKey(pool, device.name) in keys
            for pool, slices in self._stored().items()
            for one in slices.values()
            for device in one.spec.devices or ()
        )

    async def _run(self) -> None:
        while True:
            async with TaskScope() as scope:
                informer = self._informer = Informer(self._client, SLICE, self._mine, from_server_cache=True)
                informer.on_change(self._on_slice)
                informer.on_synced(self._due.poke)
                informer.on_synced(self._on_listed)
                scope.spawn(informer.run())
                await self._follow(informer)
            self._informer, self._deleted, self.trouble = None, {}, None
            if not self._wanted:
                self._task = None
                return

    async def _follow(self, informer: Informer[Slice]) -> None:
        """Returns once nothing is wanted and nothing is stored."""
        loop = asyncio.get_running_loop()
        with suppress(TimeoutError):
            async with asyncio.timeout(LIST_SECONDS):
                await informer.wait_synced()
        failures = 0
        while True:
            self._writing = True
            try:
                await (self._write_all(informer) if informer.synced else self._probe())
            except ApiError as error:
                failures += 1
                self._note(error, failures)
            else:
                failures, self.trouble = 0, None
            self._writing = False
            self._rounds.set()
            self._rounds.clear()
            self._on_round()
            known = informer.synced or isinstance(self.trouble, NotFound)
            if known and not (self._wanted or self._stored() or self._unconfirmed):
                return
            if failures:
                await asyncio.sleep(self._client.clock.jitter(backoff(failures, first=0.25, most=10)))
            else:
                inherited = any(pool not in self._ever_wanted for pool in self._stored())
                await self._due.wait(max(self._inherited_until - loop.time(), 0.01) if inherited else None)

    def _note(self, error: ApiError, failures: int) -> None:
        if failures == 1 and error.code != 409:
            log.warning("publishing ResourceSlices: %s", error)
        # Without an answer there is no report either, and one that came late would tell of the past.
        if error.code in _REFUSALS or (error.code and failures >= PATIENCE):
            self.trouble = error
            self.looked.set()

    async def _probe(self) -> None:
        """Raises what keeps the informer from its list."""
        async with aclosing(self._client.cached_pages(SLICE, self._mine, not_older_than="0")) as pages:
            await anext(pages)

    async def _write_all(self, informer: Informer[Slice]) -> None:
        """Raises the first failure, but only after each pool has had its turn."""
        inheriting = self._inherited_until - asyncio.get_running_loop().time() > 0.001
        failure = None
        for pool in dict.fromkeys([*self._stored(), *self._wanted, *self._unconfirmed]):
            if pool in self._ever_wanted or not inheriting:
                try:
                    await self._write(informer, pool)
                except ApiError as error:
                    failure = failure or error
        if failure:
            raise failure

    async def _write(self, informer: Informer[Slice], pool: str) -> None:
        if pool in self._unconfirmed:
            for found in await self._client.list(SLICE, self._mine):
                informer.remember(found)
            del self._unconfirmed[pool]
        stored, chunks = self._stored().get(pool, {}), self._wanted.get(pool, [])
        offered = {device.name for chunk in chunks for device in chunk}
        surplus = any(
            device.name not in offered for one in stored.values() for device in one.spec.devices or ()
        )
        if chunks and not self._may_add and not surplus:
            return
        plan, kept = self._plan(pool, stored), [slice_name(pool, index) for index in range(len(chunks))]
        owned = {"ownerReferences": [await self._owner()]} if plan.keys() - stored.keys() else {}
        stamp = {"annotations": {BOOT_ID: self._boot_id()}}
        for name, spec in plan.items():
            if name in stored:
                written = await self._patch(stored[name], spec, stamp)
            else:
                written = await self._create(name, spec, {**owned, **stamp})
            informer.remember(written)
            if written.spec != spec:
                raise Invalid(
                    422, "Altered", f"the ResourceSlice {name} is stored otherwise than it was sent"
                )
        for name, one in stored.items():
            if name not in kept:
                with suppress(NotFound):
                    await self._client.delete(SLICE, name, uid=one.metadata.uid)
                if informer.get(name):
                    self._deleted[one.metadata.uid] = None

    async def _create(self, name: str, spec: SliceSpec, metadata: Mapping[str, object]) -> Slice:
        try:
            written = await self._client.create(SLICE, SLICE.manifest(name, metadata=metadata, spec=spec))
        except ApiError as error:
            if error.code not in _REFUSALS:
                self._has_listed, self._unconfirmed[spec.pool.name] = True, None
            raise
        self._has_listed = True
        return written

    async def _owner(self) -> dict[str, str]:
        """Read afresh: with the UID of a Node that was deleted, a new slice would be collected at once."""
        if node := await self._client.find(_NODE, self._node):
            return _NODE.reference(node.metadata)
        raise Conflict(409, "Conflict", f"there is no Node {self._node}")

    async def _patch(self, old: Slice, spec: SliceSpec, metadata: Mapping[str, object]) -> Slice:
        patch = {"metadata": metadata, "spec": {"pool": spec.pool, "devices": spec.devices}}
        try:
            return await self._client.patch_unchanged(SLICE, old.metadata, patch)
        except NotFound:
            raise Conflict(409, "Conflict", f"the ResourceSlice {old.metadata.name} has gone") from None

    def _plan(self, pool: str, stored: Mapping[str, Slice]) -> dict[str, SliceSpec]:
        """The slices to write. The scheduler reads only a pool's highest generation."""
        chunks = self._wanted.get(pool, [])

        def differing(generation: int) -> dict[str, SliceSpec]:
            header = SlicePool(pool, generation, len(chunks))
            specs = {
                slice_name(pool, i): SliceSpec(DRIVER, header, self._node, c or None)
                for i, c in enumerate(chunks)
            }
            return {
                name: spec for name, spec in specs.items() if name not in stored or stored[name].spec != spec
            }

        generation = max((one.spec.pool.generation for one in stored.values()), default=1)
        plan = differing(generation)
        overwritten = sum(stored[name].spec.pool.generation == generation for name in plan if name in stored)
        # One write is seen whole, so it need not cost one for each other slice too.
        one_of_many = len(plan) == 1 < len(chunks)
        return differing(generation + 1) if overwritten and not one_of_many else plan

    def _stored(self) -> dict[str, dict[str, Slice]]:
        """By pool, and then by name."""
        pools: dict[str, dict[str, Slice]] = {}
        for one in self._informer.values() if self._informer else ():
            if one.metadata.uid not in self._deleted:
                pools.setdefault(one.spec.pool.name, {})[one.metadata.name] = one
        return pools

    def _on_listed(self) -> None:
        if self._informer and not self.looked.is_set():
            self._on_found(self._informer.values())
        self.looked.set()

    def _on_slice(self, old: Slice | None, new: Slice | None) -> None:
        self._has_listed = True
        if old and (new is None or new.metadata.uid != old.metadata.uid):
            self._deleted.pop(old.metadata.uid, None)
        self._due.poke()
