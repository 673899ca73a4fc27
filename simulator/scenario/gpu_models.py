"""The GPU models of a scenario: the built-in ones, and the user's own."""

import math

from fakes.nvml.models import MODELS, GpuModel, MigProfile
from simulator.scenario.document import Document
from simulator.scenario.format import ModelEntry
from simulator.scenario.source import nearest, quoted

DEFAULT_GIB = 16

Models = dict[str, GpuModel]


def models_of(document: Document) -> Models:
    models = dict(MODELS)
    taken = {name.casefold() for name in models}
    for index, entry in enumerate(document.scenario.models):
        place = f"models[{index}]"
        if entry.name.casefold() in taken:
            raise document.error(f"{place}.name", f"there is a model {quoted(entry.name)} already")
        taken.add(entry.name.casefold())
        models[entry.name] = _own_model(document, place, entry)
    return models


def find_model(document: Document, place: str, name: str, models: Models) -> str:
    if name in models:
        return name
    best = nearest(name, models)
    if best.casefold() != name.casefold():
        raise document.error(
            place,
            f"unknown model {quoted(name)}; the nearest is {best!r}, of {', '.join(list(models)[:20])}",
        )
    return best


def _own_model(document: Document, place: str, entry: ModelEntry) -> GpuModel:
    product, pci_device = entry.product or entry.name, int(entry.pci_device, 16)
    if not entry.mig_like:
        return GpuModel(product, pci_device, (entry.memory_gib or DEFAULT_GIB) << 10)
    with_mig = {name: model for name, model in MODELS.items() if model.profiles}
    like = with_mig[find_model(document, f"{place}.migLike", entry.mig_like, with_mig)]
    model = like._replace(product=product, pci_device=pci_device)
    if entry.memory_gib is None:
        return model
    slices = like.profiles[-1].size
    if entry.memory_gib < slices:
        raise document.error(f"{place}.memoryGiB", f"must be at least {slices}, for as many MIG slices")
    profiles = tuple(_resized(profile, entry.memory_gib / slices) for profile in like.profiles)
    return model._replace(memory_mib=entry.memory_gib << 10, profiles=profiles)


def _resized(profile: MigProfile, gib_per_slice: float) -> MigProfile:
    # Halves round up, which gives the names of all built-in models from their nominal memory.
    gib = math.floor(profile.size * gib_per_slice + 0.5)
    return profile._replace(name=f"{profile.compute_slices}g.{gib}gb{'+me' if profile.media else ''}")
