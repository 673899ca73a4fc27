"""Object metadata, and the descriptor that ties a Python type to a Kubernetes resource."""

from typing import Any, Generic, TypeVar

import msgspec

from gpuplane.api.model import Model


class ObjectMeta(Model, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: str = ""
    deletion_timestamp: str = ""
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    annotations: dict[str, str] = msgspec.field(default_factory=dict)

    @property
    def key(self) -> str:
        return object_key(self.name, self.namespace)


def object_key(name: str, namespace: str = "") -> str:
    return f"{namespace}/{name}" if namespace else name


class Object(Model, frozen=True):
    metadata: ObjectMeta


T = TypeVar("T")
V = TypeVar("V")


class Kind(Generic[T]):
    """A resource of the API, and the type that its objects are decoded into."""

    def __init__(self, api_version: str, name: str, plural: str, model: type[T], *, namespaced: bool) -> None:
        self.api_version = api_version
        self.name = name
        self.plural = plural
        self.model = model
        self.namespaced = namespaced
        self.decode = msgspec.json.Decoder(model).decode

    def view(self, model: type[V]) -> "Kind[V]":
        """The same resource, decoded into another type: a smaller one, or `dict` for everything."""
        return Kind(self.api_version, self.name, self.plural, model, namespaced=self.namespaced)

    def manifest(self, name: str, *, namespace: str = "", **body: Any) -> dict[str, Any]:
        metadata = {"name": name, **body.pop("metadata", {})}
        if namespace:
            metadata["namespace"] = namespace
        return {"apiVersion": self.api_version, "kind": self.name, "metadata": metadata, **body}

    def reference(self, metadata: ObjectMeta) -> dict[str, str]:
        """What an owner reference and an Event need to point at an object."""
        return {"apiVersion": self.api_version, "kind": self.name, "name": metadata.name, "uid": metadata.uid}
