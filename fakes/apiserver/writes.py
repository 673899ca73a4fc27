"""Create, update, patch, bind and delete."""

import random

from fakes.apiserver import dra
from fakes.apiserver.admission import Admission, Attempt, Chain, User
from fakes.apiserver.patches import apply_patch
from fakes.apiserver.record import Parts, Record, decode, encode
from fakes.apiserver.resources import Json, Resource
from fakes.apiserver.status_writes import plain_status_write
from fakes.apiserver.storage import Storage, key_of
from fakes.apiserver.table import Table
from fakes.apiserver.validation import fill_in_defaults, validate
from gpuplane.api.meta import object_key
from gpuplane.clock import Clock
from gpuplane.kube.errors import ApiError, api_error
from gpuplane.kube.transport import JSON_PATCH, Request

# No client can set these.
_SERVER_METADATA = (
    "uid",
    "resourceVersion",
    "creationTimestamp",
    "generation",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
)
_NAME_ALPHABET = "bcdfghjklmnpqrstvwxz2456789"


def stored_record(table: Table, request: Request) -> Record:
    record = table.records.get(object_key(request.name, request.namespace))
    if record is None:
        raise api_error(404, "NotFound", f'{table.resource} "{request.name}" not found')
    return record


def _conflict(resource: Resource, name: str, cause: str) -> ApiError:
    return api_error(409, "Conflict", f'Operation cannot be fulfilled on {resource} "{name}": {cause}')


class Writes:
    def __init__(self, storage: Storage, admission: Admission, *, clock: Clock, rng: random.Random) -> None:
        self.dra_support = dra.DraSupport.EXTENDED_RESOURCES
        self._storage = storage
        self._admission = admission
        self._clock = clock
        self._rng = rng

    async def create(self, user: User, table: Table, request: Request) -> bytes:
        resource = table.resource
        if resource.namespaced and request.namespace not in self._storage.tables["namespaces"].records:
            raise api_error(404, "NotFound", f'namespaces "{request.namespace}" not found')
        obj = decode(request.body)
        _place(resource, obj, request)
        fill_in_defaults(resource, obj)
        chain = self._admission.chain(resource, "", "CREATE")
        if chain.mutating:
            name = obj["metadata"].get("name", "")
            attempt = Attempt(user, "CREATE", resource, request, encode(obj), None, name=name)
            obj = await self._admission.mutate(chain, attempt)
        self._initialise(resource, obj)
        if self.dra_support is dra.DraSupport.NO_GATE:
            dra.drop_gated_fields(resource.kind, obj, None)
        validate(resource, obj, None)
        if chain.judges:
            attempt = Attempt(
                user, "CREATE", resource, request, encode(obj), None, name=obj["metadata"]["name"]
            )
            await self._admission.validate(chain, attempt)
        if key_of(obj) in table.records:
            raise api_error(409, "AlreadyExists", f'{resource} "{obj["metadata"]["name"]}" already exists')
        return encode(obj) if "dryRun" in request.query else self._storage.put(table, obj, None)

    async def change(self, user: User, table: Table, request: Request) -> bytes:
        """An update or a patch."""
        resource = table.resource
        if request.subresource not in ("", "status" if resource.has_status else ""):
            raise api_error(404, "NotFound", f"{resource} has no subresource {request.subresource}")
        chain = self._admission.chain(resource, request.subresource, "UPDATE")
        while True:
            record = stored_record(table, request)
            plain = (
                request.subresource and not chain.mutating and plain_status_write(resource, record, request)
            )
            if plain:
                parts, status = plain
            else:
                new, old = await self._changed(user, chain, resource, record, request)
                parts = Parts.of(new)
            if chain.judges:
                attempt = Attempt(user, "UPDATE", resource, request, parts.at(record.version), record.raw)
                await self._admission.validate(chain, attempt)
            # A webhook may have taken long enough for another write to land.
            if table.records.get(record.key) is record:
                break
        if plain:
            unchanged = len(parts.status) == record.status_length and parts == record.parts()
            return record.raw if unchanged else self._storage.put_status(table, record, parts, status)
        return record.raw if new == old else self._storage.put(table, new, old, parts)

    async def _changed(
        self, user: User, chain: Chain, resource: Resource, record: Record, request: Request
    ) -> tuple[Json, Json]:
        """The object as the write would leave it, and as it is."""
        reads_status = request.subresource or request.content_type == JSON_PATCH or not resource.has_status
        old = decode(record.raw) if reads_status or chain.mutating else record.with_raw_status()
        if request.verb == "update":
            sent = decode(request.body)
        else:
            sent = apply_patch(old, request.body, request.content_type)
        _place(resource, sent, request)
        _check_preconditions(resource, request, sent["metadata"], old["metadata"])
        if chain.mutating:
            attempt = Attempt(user, "UPDATE", resource, request, encode(sent), record.raw)
            sent = await self._admission.mutate(chain, attempt)
        new = _permitted_part(resource, request.subresource, sent, old)
        if resource.group == dra.GROUP:
            fill_in_defaults(resource, new)
            if self.dra_support is dra.DraSupport.NO_GATE:
                dra.drop_gated_fields(resource.kind, new, old)
        validate(resource, new, old)
        if "generation" in old["metadata"] and new.get("spec") != old.get("spec"):
            new["metadata"]["generation"] += 1
        return new, old

    async def bind(self, table: Table, request: Request) -> bytes:
        pod, binding = decode(stored_record(table, request).raw), decode(request.body)
        if binding["metadata"].get("uid", pod["metadata"]["uid"]) != pod["metadata"]["uid"]:
            raise _conflict(table.resource, request.name, "Precondition failed: the UID differs")
        if pod["spec"].get("nodeName") or "deletionTimestamp" in pod["metadata"]:
            raise _conflict(
                table.resource, request.name, "the pod is already assigned to a node, or being deleted"
            )
        bound = {
            **pod,
            "spec": {**pod["spec"], "nodeName": binding["target"]["name"]},
            "status": {**pod["status"], "conditions": [{"type": "PodScheduled", "status": "True"}]},
        }
        self._storage.put(table, bound, pod)
        return b"{}"

    async def delete(self, user: User, table: Table, request: Request) -> bytes:
        attempt = Attempt(user, "DELETE", table.resource, request, None, stored_record(table, request).raw)
        await self._admission.validate(self._admission.chain(table.resource, "", "DELETE"), attempt)
        obj, options = decode(stored_record(table, request).raw), decode(request.body or b"{}")
        for field, expected in options.get("preconditions", {}).items():
            if obj["metadata"][field] != expected:
                raise _conflict(table.resource, request.name, f"Precondition failed: the {field} differs")
        self._storage.delete(table, obj, options.get("gracePeriodSeconds"))
        return b"{}"

    def _initialise(self, resource: Resource, obj: Json) -> None:
        metadata = obj["metadata"]
        for field in _SERVER_METADATA:
            metadata.pop(field, None)
        if not metadata.get("name") and "generateName" in metadata:
            metadata["name"] = metadata["generateName"][:58] + "".join(self._rng.choices(_NAME_ALPHABET, k=5))
        h = f"{self._rng.getrandbits(128):032x}"
        metadata["uid"] = f"{h[:8]}-{h[8:12]}-4{h[13:16]}-8{h[17:20]}-{h[20:]}"
        metadata["creationTimestamp"] = self._clock.timestamp()
        if resource.schema:
            metadata["generation"] = 1
            if resource.has_status:
                obj.pop("status", None)
        elif resource.kind == "Pod":
            obj["status"] = {"phase": "Pending"}
        elif resource.kind == "ResourceClaim":
            obj["status"] = {}
        elif resource.group == dra.GROUP:
            metadata["generation"] = 1


def _place(resource: Resource, obj: Json, request: Request) -> None:
    """Check that the object is what, and where, the request's path says."""
    if (obj.get("apiVersion"), obj.get("kind")) != (resource.api_version, resource.kind):
        raise api_error(400, "BadRequest", f"the body is not a {resource.kind} of {resource.api_version}")
    metadata = obj.setdefault("metadata", {})
    if request.name and metadata.get("name") != request.name:
        raise api_error(400, "BadRequest", "the name of the object does not match the name on the URL")
    if resource.namespaced:
        metadata["namespace"] = request.namespace
    else:
        metadata.pop("namespace", None)


def _check_preconditions(resource: Resource, request: Request, sent: Json, old: Json) -> None:
    version = sent.get("resourceVersion")
    if not version and resource.schema and request.verb == "update":
        raise api_error(422, "Invalid", "metadata.resourceVersion: must be specified for an update")
    if version and version != old["resourceVersion"]:
        raise _conflict(
            resource, request.name, "the object has been modified; apply your changes to the latest version"
        )
    if sent.get("uid", old["uid"]) != old["uid"]:
        raise _conflict(resource, request.name, "Precondition failed: the UID differs")


def _permitted_part(resource: Resource, subresource: str, sent: Json, old: Json) -> Json:
    """The old object, with as much of `sent` as this path may change."""
    metadata, before = sent["metadata"].copy(), old["metadata"]
    for key in _SERVER_METADATA:
        if key in before:
            metadata[key] = before[key]
        elif key in metadata:
            del metadata[key]
    if subresource:
        # Kubernetes' own kinds, unlike custom ones, let a status write change labels and annotations.
        new, status = (
            {**old, "metadata": old["metadata"] if resource.schema else metadata},
            sent.get("status"),
        )
    else:
        new, status = {**sent, "metadata": metadata}, (old if resource.has_status else sent).get("status")
    if status is None:
        new.pop("status", None)
    else:
        new["status"] = status
    return new
