"""GPU models and their MIG profiles, from NVIDIA's published guides. None was checked against a card.

Inferred rather than published: the placements on H100, H200 and B200, and the profile ids on H200,
B200 and A30.
"""

from typing import NamedTuple


class MigProfile(NamedTuple):
    name: str
    # A profile is looked up by its enum, and every other call takes its id.
    enum: int
    id: int
    most: int
    # Placements count memory slices.
    starts: tuple[int, ...]
    size: int

    @property
    def compute_slices(self) -> int:
        return int(self.name.partition("g")[0])

    @property
    def gigabytes(self) -> int:
        return int(self.name.partition(".")[2].partition("gb")[0])

    @property
    def media(self) -> bool:
        return self.name.endswith("+me")


class GpuModel(NamedTuple):
    product: str
    pci_device: int
    memory_mib: int
    profiles: tuple[MigProfile, ...] = ()
    # Ampere changes MIG mode by a reset and keeps it across a reboot. Later chips do neither.
    ampere: bool = False

    def profile(self, name: str) -> MigProfile | None:
        return next((profile for profile in self.profiles if profile.name == name), None)


def _seven_slices(eighth: int, quarter: int, half: int, whole: int) -> tuple[MigProfile, ...]:
    anywhere = tuple(range(7))
    return (
        MigProfile(f"1g.{eighth}gb", 0, 19, 7, anywhere, 1),
        MigProfile(f"1g.{eighth}gb+me", 7, 20, 1, anywhere, 1),
        MigProfile(f"1g.{quarter}gb", 9, 15, 4, (0, 2, 4, 6), 2),
        MigProfile(f"2g.{quarter}gb", 1, 14, 3, (0, 2, 4), 2),
        MigProfile(f"3g.{half}gb", 2, 9, 2, (0, 4), 4),
        MigProfile(f"4g.{half}gb", 3, 5, 1, (0,), 4),
        MigProfile(f"7g.{whole}gb", 4, 0, 1, (0,), 8),
    )


_A30 = (
    MigProfile("1g.6gb", 0, 14, 4, (0, 1, 2, 3), 1),
    MigProfile("1g.6gb+me", 7, 21, 1, (0, 1, 2, 3), 1),
    MigProfile("2g.12gb", 1, 5, 2, (0, 2), 2),
    MigProfile("2g.12gb+me", 8, 6, 1, (0, 2), 2),
    MigProfile("4g.24gb", 3, 0, 1, (0,), 4),
)

MODELS = {
    "A100-40GB": GpuModel("NVIDIA A100-SXM4-40GB", 0x20B0, 40960, _seven_slices(5, 10, 20, 40), ampere=True),
    "A100-80GB": GpuModel("NVIDIA A100-SXM4-80GB", 0x20B2, 81920, _seven_slices(10, 20, 40, 80), ampere=True),
    "A30": GpuModel("NVIDIA A30", 0x20B7, 24576, _A30, ampere=True),
    "H100-80GB": GpuModel("NVIDIA H100 80GB HBM3", 0x2330, 81559, _seven_slices(10, 20, 40, 80)),
    "H200": GpuModel("NVIDIA H200", 0x2335, 143771, _seven_slices(18, 35, 71, 141)),
    "B200": GpuModel("NVIDIA B200", 0x2901, 183359, _seven_slices(23, 45, 90, 180)),
    "T4": GpuModel("Tesla T4", 0x1EB8, 15360),
    "L4": GpuModel("NVIDIA L4", 0x27B8, 23034),
    "L40S": GpuModel("NVIDIA L40S", 0x26B9, 46068),
}
