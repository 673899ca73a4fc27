"""The keys of a scenario file. Their descriptions go into its JSON Schema."""

from typing import Annotated

import msgspec
from msgspec import Meta

from fakes.nvml.machine import MAX_GPUS
from fakes.nvml.models import MODELS
from gpuplane.api.model import Model, doc
from gpuplane.api.pool import PoolResource, PoolSpec, Unit
from gpuplane.controllers.settings import ControllerSettings
from simulator.scenario.distributions import Length
from simulator.scenario.durations import Seconds
from simulator.scenario.fault_format import Expect, FaultEntry

MAX_NODES = 50_000
MAX_FLEET_GPUS = 400_000
MAX_POOLS = 20_000
MAX_PODS = 500_000
MAX_UNITS = 1_000_000

_NAME = r"^[A-Za-z0-9][A-Za-z0-9 ._()/+-]{0,62}$"


class ModelEntry(Model, frozen=True):
    name: Annotated[str, Meta(pattern=_NAME), doc("What `fleet` and `pools` call it.")]
    product: Annotated[str, Meta(pattern=_NAME), doc("The name that NVML gives. By default, `name`.")] = ""
    memory_gib: Annotated[
        Annotated[int, Meta(ge=1, le=4096)] | None, doc("Its memory. By default that of `migLike`, or 16.")
    ] = msgspec.field(default=None, name="memoryGiB")
    mig_like: Annotated[
        str,
        doc(
            "A built-in model whose MIG layouts it has, with the profiles named after its own memory.",
            examples=[name for name, model in MODELS.items() if model.profiles],
        ),
    ] = ""
    pci_device: Annotated[str, Meta(pattern="^[0-9a-fA-F]{4}$"), doc("Its PCI device id, such as 2330.")] = (
        "0000"
    )


class FleetEntry(Model, frozen=True):
    model: Annotated[str, doc("A built-in GPU model, or one of `models`.", examples=list(MODELS))]
    nodes: Annotated[int, Meta(ge=1, le=MAX_NODES), doc("How many such nodes.")] = 1
    gpus_per_node: Annotated[int, Meta(ge=1, le=MAX_GPUS), doc("How many GPUs each has.")] = 8
    labels: Annotated[dict[str, str], doc("More labels for these nodes.")] = msgspec.field(
        default_factory=dict
    )


class PoolEntry(PoolSpec, frozen=True):
    resource: Annotated[PoolResource, doc("How GPUs are cut into the units that Pods request.")] = (
        PoolResource(Unit.CARD)
    )
    name: Annotated[str, doc("The pool's name. That of a pool in `manifests` gives that pool its GPUs.")] = ""
    namespace: Annotated[str, doc("With a namespace it is a GPUPool, and without one a ClusterGPUPool.")] = ""
    count: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_POOLS)] | None,
        doc("That many generated tenants, each a namespace and a GPUPool. `name` becomes a prefix."),
    ] = None
    gpus: Annotated[int, Meta(ge=0, le=MAX_FLEET_GPUS), doc("GPUs for each pool, in fleet order.")] = 0
    model: Annotated[str, doc("Hand out only GPUs of this model.", examples=list(MODELS))] = ""
    whole_nodes: Annotated[
        bool, doc("Share no node with another pool, as pools of different backends cannot.")
    ] = False

    @property
    def spec(self) -> PoolSpec:
        return PoolSpec(**{field: getattr(self, field) for field in PoolSpec.__struct_fields__})


class WorkloadEntry(Model, frozen=True):
    pool: Annotated[
        str, doc("A pool's name, or a pattern such as '*'. Each matching pool gets the Pods.")
    ] = ""
    namespace: Annotated[str, doc("Where the Pods run. By default the pool's, or `default`.")] = ""
    pods: Annotated[int, Meta(ge=0, le=MAX_PODS), doc("How many Pods.")] = 1
    units: Annotated[int, Meta(ge=1, le=MAX_UNITS), doc("What each requests of its pool.")] = 1
    start: Annotated[Seconds, doc("When the first is submitted, from when the pools have settled.")] = 0
    interval: Annotated[Length, doc("The gap to each next Pod: fixed, or drawn from a distribution.")] = 0
    duration: Annotated[
        Length | None, doc("How long each runs once started: fixed, or drawn. By default, for ever.")
    ] = None
    template: Annotated[str, doc("A file with the Pod, Job or Deployment that each Pod is made from.")] = ""
    trace: Annotated[
        str, doc("In place of all other keys: a CSV file with name, pool, units, start and duration.")
    ] = ""


class Scenario(Model, frozen=True):
    fleet: Annotated[tuple[FleetEntry, ...], doc("The nodes.", minItems=1)]
    description: Annotated[str, doc("One line for `gpuplane sim list`.")] = ""
    seed: Annotated[int, doc("Decides all that is random. `--seed` replaces it.")] = 1
    settings: Annotated[ControllerSettings, doc("The controllers' settings.")] = ControllerSettings()
    models: Annotated[tuple[ModelEntry, ...], doc("GPU models besides the built-in ones.")] = ()
    manifests: Annotated[
        tuple[str, ...], doc("YAML or JSON files, or folders of them, with pools, namespaces and Pods.")
    ] = ()
    pools: Annotated[tuple[PoolEntry, ...], doc("The pools. Each takes any field of a pool's spec.")] = ()
    workloads: Annotated[tuple[WorkloadEntry, ...], doc("Pods, submitted once the pools have settled.")] = ()
    faults: Annotated[tuple[FaultEntry, ...], doc("What breaks, and when.")] = ()
    expect: Annotated[Expect, doc("Upper limits. A run that passes one exits 1.")] = Expect()
