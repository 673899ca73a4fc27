"""What a container of a HAMi pool must have been told, for HAMi-core to hold it to its share."""

from collections import Counter
from collections.abc import Iterator

from fakes.nvml.machine import Machine, Process
from simulator.checker.ids import parse_id


def share_violations(machine: Machine, slices: dict[Process, int]) -> Iterator[str]:
    """`slices` has the containers on whole cards, each with its pool's slicesPerUnit."""
    caches: Counter[str] = Counter()
    for process, per_card in slices.items():
        envs, mounts = dict(process.envs), dict(process.mounts)
        cache = mounts.get(envs.get("CUDA_DEVICE_MEMORY_SHARED_CACHE", ""))
        if cache is None or "/etc/ld.so.preload" not in mounts:
            yield f"Pod {process.owner} runs without HAMi-core"
            continue
        caches[cache] += 1
        if cache not in machine.hami_files.containers:
            yield f"Pod {process.owner} runs, and its files for HAMi-core are gone"
        held = Counter(parse_id(text).gpu for text in process.ids)
        cards = sorted((gpu for gpu in machine.gpus if gpu.uuid in held), key=lambda gpu: gpu.address)
        for index, gpu in enumerate(cards):
            for name, whole in (("MEMORY", gpu.model.memory_mib), ("SM", 100)):
                variable = f"CUDA_DEVICE_{name}_LIMIT"
                limit = envs.get(f"{variable}_{index}", envs.get(variable, "0"))
                # 0 is no limit at all. Shares that are no larger than this add up to no more than the card.
                share = max(1, whole * held[gpu.uuid] // per_card)
                if limit != f"{share}{'m' if name == 'MEMORY' else ''}":
                    yield f"Pod {process.owner} has {variable} {limit}, and its share of the card is {share}"
    if any(users > 1 for users in caches.values()):
        yield "two containers share one cache of HAMi-core"
