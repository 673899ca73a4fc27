"""What a scenario takes from the user's own manifests, and what it says about the rest."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gpuplane.api import names
from gpuplane.api.model import Model
from gpuplane.api.pool import API_VERSION, CLUSTER_GPU_POOL, GPU_POOL, PoolRef, PoolSpec
from gpuplane.api.selectors import DNS_LABEL
from simulator.scenario.document import Document
from simulator.scenario.manifest_files import Manifest, Metadata, files_under, manifests_in
from simulator.scenario.reader import Partial
from simulator.scenario.source import ScenarioError, printable, quoted
from simulator.scenario.templates import PLAIN_GPU, POD_KINDS, Template, read_template

# Where kubectl puts an object that names no namespace.
DEFAULT_NAMESPACE = "default"

_VERSIONS = {GPU_POOL.name: API_VERSION, CLUSTER_GPU_POOL.name: API_VERSION, "Namespace": "v1", **POD_KINDS}
_BY_FOLDED = {kind.casefold(): kind for kind in _VERSIONS}


class _Named(Partial, frozen=True):
    metadata: Metadata


class _Pool(Model, frozen=True):
    metadata: Metadata
    spec: PoolSpec
    api_version: str = ""
    kind: str = ""
    status: Partial = Partial()


class OwnPool(NamedTuple):
    ref: PoolRef
    spec: PoolSpec
    manifest: Manifest


def namespace_problem(name: str) -> str:
    if name and (len(name) > 63 or not re.fullmatch(DNS_LABEL, name)):
        return f"{quoted(name)} is not a namespace: use up to 63 lower case letters, digits and '-'"
    return ""


class Manifests:
    def __init__(self, document: Document) -> None:
        self.pools: dict[str, OwnPool] = {}
        # Whether each may use pools.
        self.namespaces: dict[str, bool] = {}
        # The Pods, Jobs and Deployments that are to run.
        self.templates: list[Template] = []
        # By what is said: about how many objects, and the first of them.
        self._notes: dict[str, tuple[int, Manifest]] = {}
        self._seen: dict[tuple[str, str, str], Manifest] = {}
        # A folder may hold the scenario itself, and its templates.
        templates = (
            document.beside(entry.template) for entry in document.scenario.workloads if entry.template
        )
        others = {_identity(path) for path in (document.path, *templates)}
        read = set()
        for index, name in enumerate(document.scenario.manifests):
            try:
                if not name:
                    raise ScenarioError("must name a file or a folder")
                for file in files_under(path := document.beside(name)):
                    identity = _identity(file)
                    if identity not in read and (file == path or identity not in others):
                        read.add(identity)
                        self._read(file)
            except ScenarioError as error:
                raise document.error(f"manifests[{index}]", str(error)) from None
        self._drop_owners_of_listed_pods()

    def note(self, manifest: Manifest, text: str) -> None:
        count, first = self._notes.get(text, (0, manifest))
        self._notes[text] = count + 1, first

    def notes(self) -> Iterator[str]:
        for text, (count, first) in self._notes.items():
            yield printable(f"{first}{f' and {count - 1:,} more' if count > 1 else ''}: {text}")

    def note_unmodelled(self, template: Template) -> None:
        for field in template.ignored:
            self.note(template.manifest, f"{field} is not modelled, and is left out")
        for resource in template.unserved():
            self.note(
                template.manifest, f"fake nodes have no {quoted(resource)}, so that request is left out"
            )

    def _read(self, file: Path) -> None:
        for manifest in manifests_in(file):
            if not manifest.kind:
                self.note(manifest, "skipped, as it has no `kind`")
            elif not is_simulated(manifest):
                self.note(manifest, f"skipped, as the kind {quoted(manifest.kind)} is not simulated")
            elif manifest.kind == "Namespace":
                self._add_namespace(manifest)
            elif manifest.kind in POD_KINDS:
                self._add_pods(read_template(manifest))
            else:
                self._add_pool(manifest)

    def _identify(self, manifest: Manifest, metadata: Metadata, *, namespaced: bool) -> str:
        """Returns its namespace."""
        if not (metadata.name or (metadata.generate_name and manifest.kind in POD_KINDS)):
            raise manifest.error("metadata", "needs a `name`")
        namespace = (metadata.namespace or DEFAULT_NAMESPACE) if namespaced else ""
        if problem := namespace_problem(namespace):
            raise manifest.error("metadata.namespace", problem)
        first = self._seen.setdefault((manifest.kind, namespace, metadata.name), manifest)
        if metadata.name and first is not manifest:
            raise manifest.error(
                "metadata.name", f"the {manifest.kind} {quoted(metadata.name)} is at {first} too"
            )
        return namespace

    def _add_namespace(self, manifest: Manifest) -> None:
        metadata = manifest.read(_Named).metadata
        if problem := namespace_problem(metadata.name):
            raise manifest.error("metadata.name", problem)
        if not metadata.name:
            raise manifest.error("metadata", "needs a `name`")
        # Files that each begin with the same Namespace are common. As with kubectl, the last one stands.
        self.namespaces[metadata.name] = metadata.labels.get(names.ENABLED_LABEL) == "true"

    def _add_pool(self, manifest: Manifest) -> None:
        pool = manifest.read(_Pool)
        name = pool.metadata.name
        namespace = self._identify(manifest, pool.metadata, namespaced=manifest.kind == GPU_POOL.name)
        if name in self.pools:
            raise manifest.error(
                "metadata.name", f"{quoted(name)} is the name of the pool at {self.pools[name].manifest} too"
            )
        self.pools[name] = OwnPool(PoolRef(name, namespace), pool.spec, manifest)

    def _add_pods(self, template: Template) -> None:
        manifest = template.manifest
        self._identify(manifest, template.metadata, namespaced=True)
        if template.idle:
            self.note(manifest, f"skipped, as the {manifest.kind} is finished or suspended")
        elif not template.requests():
            hint = f"; to turn its {PLAIN_GPU} to one, make it the `template` of a workload with a `pool`"
            why = f"skipped, as the {manifest.kind} requests no pool"
            self.note(manifest, why + hint if PLAIN_GPU in template.unserved() else why)
        else:
            self.templates.append(template)

    def _drop_owners_of_listed_pods(self) -> None:
        """`kubectl get all` shows a Deployment and its Pods, which must not count twice."""
        owners = {
            # A Deployment owns its Pods through a ReplicaSet, which is named after it with a hash.
            ("Deployment", pod.metadata.namespace, owner.name.rpartition("-")[0])
            if owner.kind == "ReplicaSet"
            else (owner.kind, pod.metadata.namespace, owner.name)
            for pod in self.templates
            if pod.manifest.kind == "Pod"
            for owner in pod.metadata.owner_references
        }
        listed, self.templates = self.templates, []
        for template in listed:
            kind = template.manifest.kind
            if kind != "Pod" and (kind, template.metadata.namespace, template.metadata.name) in owners:
                self.note(template.manifest, f"skipped, as the {kind}'s Pods are listed themselves")
            else:
                self.templates.append(template)


def is_simulated(manifest: Manifest) -> bool:
    """Raises `ScenarioError` for what is meant as one of our kinds, but that a cluster would refuse."""
    kind = _BY_FOLDED.get(manifest.kind.casefold())
    if kind is None:
        return False
    version = _VERSIONS[kind]
    # Others have kinds of these names too, such as Volcano's Job.
    if (
        "." in manifest.api_version.partition("/")[0]
        and "/" in manifest.api_version
        and version != API_VERSION
    ):
        return False
    if manifest.kind != kind:
        raise manifest.error("kind", f"must be {kind}, not {quoted(manifest.kind)}")
    if manifest.api_version != version:
        raise manifest.error(
            "apiVersion", f"must be {version} for a {kind}, not {quoted(manifest.api_version)}"
        )
    return True


def _identity(path: Path) -> object:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return path
    return status.st_dev, status.st_ino
