"""What HAMi-core must find in a container: its variables, and its files."""

from collections import Counter
from collections.abc import Sequence

from agent.engines.hami.files import ContainerFiles
from agent.engines.injection import Mount
from agent.engines.interface import Serving

# In the container. The first is where HAMi's own plugin puts it, and the last two are not ours to choose.
LIBRARY = "/usr/local/vgpu/libvgpu.so"
CACHE = "/usr/local/vgpu/usage.cache"
PRELOAD = "/etc/ld.so.preload"
LOCKS = "/tmp/vgpulock"

# The length of HAMi-core's tables, past which it reads and writes unchecked.
MOST_GPUS = 16


def bus_order(serving: Serving) -> tuple[int, str]:
    """A container numbers its GPUs in this order, whatever the order in which they were named to it."""
    return len(serving.pci_address), serving.pci_address


def variables(slices: Sequence[Serving]) -> dict[str, str]:
    """`slices` has a GPU once for each of its slices that the container gets."""
    shares = sorted(Counter(slices).items(), key=lambda share: bus_order(share[0]))
    # Rounded down, so that the shares fit the card, but not to 0, which means no limit.
    memory = [max(1, gpu.memory_mib * count // gpu.slices) for gpu, count in shares]
    compute = [max(1, 100 * count // gpu.slices) for gpu, count in shares]
    return {
        **{f"CUDA_DEVICE_MEMORY_LIMIT_{index}": f"{mib}m" for index, mib in enumerate(memory)},
        **{f"CUDA_DEVICE_SM_LIMIT_{index}": str(percent) for index, percent in enumerate(compute)},
        # For any other GPU that the container can see, as a privileged one can.
        "CUDA_DEVICE_MEMORY_LIMIT": f"{min(memory)}m",
        "CUDA_DEVICE_SM_LIMIT": str(min(compute)),
        "CUDA_DEVICE_MEMORY_SHARED_CACHE": CACHE,
        # Otherwise the compute limit follows a switch in the cache, which is there for HAMi's monitor to set.
        "GPU_CORE_UTILIZATION_POLICY": "force",
        # CUDA would put the fastest card first, and NVML would not. HAMi-core takes them to agree.
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    }


def mounts(files: ContainerFiles) -> tuple[Mount, ...]:
    return (
        Mount(LIBRARY, files.library, read_only=True),
        Mount(PRELOAD, files.preload, read_only=True),
        Mount(CACHE, files.cache, read_only=False),
        Mount(LOCKS, files.locks, read_only=False),
    )
