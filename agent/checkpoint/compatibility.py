"""Whether a checkpoint fits this machine, and on which of its GPUs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from agent.checkpoint.engines.hostonly import HostOnly
from agent.checkpoint.engines.interface import Engine, engine_names, open_engine
from agent.checkpoint.errors import BadInput, Incompatible
from agent.checkpoint.manifest import Gpu, Machine, Manifest


class Fit(NamedTuple):
    # Each saved GPU's id, and its new one.
    placement: dict[str, str]
    notes: Sequence[str]


def engine_of(manifest: Manifest) -> Engine:
    if manifest.engine is None:
        return HostOnly()
    if manifest.engine not in engine_names():
        raise Incompatible(
            f"the checkpoint needs the device engine {manifest.engine!r}, which is not installed"
        )
    return open_engine(manifest.engine)


def check(manifest: Manifest, gpus: Mapping[str, str] | None = None) -> Fit:
    """`gpus` is the user's choice of new ids for old ones. Raises `Incompatible`, and changes nothing."""
    saved, here = manifest.machine, Machine.here()
    if saved.architecture != here.architecture:
        raise Incompatible(f"the job ran on {saved.architecture}, and this machine is {here.architecture}")
    if saved.page_bytes != here.page_bytes:
        raise Incompatible(
            f"the job ran with pages of {saved.page_bytes:,} bytes, and these have {here.page_bytes:,}"
        )
    engine = engine_of(manifest)
    placement = place(manifest.gpus, engine.gpus(), gpus or {})
    return Fit(placement, engine.check(manifest, placement))


def place(saved: Sequence[Gpu], present: Sequence[Gpu], chosen: Mapping[str, str]) -> dict[str, str]:
    """The user's choice, else the same GPU, else the smallest one that will do."""
    old, free = {gpu.id: gpu for gpu in saved}, {gpu.id: gpu for gpu in present}
    for source, target in chosen.items():
        if source not in old:
            raise BadInput(f"--gpu: the job did not use {source}; it used {_listed(saved)}")
        if list(chosen.values()).count(target) > 1:
            raise BadInput(f"--gpu: {target} is named for two of the job's GPUs")
        if target not in free:
            raise Incompatible(f"there is no GPU {target}; this machine has {_listed(present)}")
        if not _fits(old[source], free[target]):
            raise Incompatible(f"{_listed([free[target]])} cannot take the place of {_listed([old[source]])}")
        del free[target]
    placement = dict(chosen)
    for gpu in saved:
        if gpu.id not in placement and free.get(gpu.id) == gpu:
            placement[gpu.id] = free.pop(gpu.id).id
    for gpu in saved:
        if gpu.id not in placement:
            if not (alike := [each for each in free.values() if _fits(gpu, each)]):
                raise Incompatible(
                    f"no GPU is left to take the place of {_listed([gpu])}. The job needs {len(saved)}, "
                    f"each of its old model and no smaller, and this machine has {_listed(present)}"
                )
            placement[gpu.id] = free.pop(min(alike, key=lambda each: each.memory_bytes).id).id
    return {gpu.id: placement[gpu.id] for gpu in saved}


def _fits(old: Gpu, new: Gpu) -> bool:
    return new.model == old.model and new.memory_bytes >= old.memory_bytes


def _listed(gpus: Sequence[Gpu]) -> str:
    return ", ".join(f"{gpu.id} ({gpu.model}, {gpu.memory_bytes >> 20:,} MiB)" for gpu in gpus) or "none"
