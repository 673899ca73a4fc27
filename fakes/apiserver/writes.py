"""Create, update, patch, bind and delete."""

import random
import uuid

from fakes.apiserver.admission import Admission, Attempt, User
from fakes.apiserver.patches import apply_patch
from fakes.apiserver.resources import Json, Resource
from fakes.apiserver.storage import Storage, key_of
from fakes.apiserver.table import Record, Table, decode, encode
from fakes.apiserver.validation import fill_in_defaults, validate
from gpuplane.api.meta import object_key
from gpuplane.clock import Clock
from gpuplane.kube.errors import ApiError, api_error
from gpuplane.kube.transport import Request

# No client can set these.
_SERVER_METADATA = (
    "uid",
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
        dry_run = "dryRun" in request.query
        mutation = Attempt(user, "CREATE", resource, "", obj, None, dry_run=dry_run)
        await self._admission.mutate(mutation)
        obj = mutation.new or obj
        self._initialise(resource, obj)
        validate(resource, obj, None)
        await self._admission.validate(Attempt(user, "CREATE", resource, "", obj, None, dry_run=dry_run))
        if key_of(obj) in table.records:
            raise api_error(409, "AlreadyExists", f'{resource} "{obj["metadata"]["name"]}" already exists')
        return encode(obj) if dry_run else self._storage.put(table, obj, None)

    async def change(self, user: User, table: Table, request: Request) -> bytes:
        """An update or a patch."""
        resource = table.resource
        if request.subresource not in ("", "status" if resource.has_status else ""):
            raise api_error(404, "NotFound", f"{resource} has no subresource {request.subresource}")
        while True:
            record = stored_record(table, request)
            old = decode(record.raw)
            if request.verb == "update":
                sent = decode(request.body)
            else:
                sent = apply_patch(decode(record.raw), request.body, request.content_type)
            _place(resource, sent, request)
            _check_preconditions(resource, request, sent["metadata"], old["metadata"])
            attempt = Attempt(user, "UPDATE", resource, request.subresource, sent, old)
            await self._admission.mutate(attempt)
            attempt.new = new = _permitted_part(resource, request.subresource, attempt.new or sent, old)
            validate(resource, new, old)
            await self._admission.validate(attempt)
            # A webhook may have taken long enough for another write to land.
            if table.records.get(record.key) is record:
                break
        if new == old:
            return record.raw
        if "generation" in old["metadata"] and new.get("spec") != old.get("spec"):
            new["metadata"]["generation"] += 1
        return self._storage.put(table, new, old)

    def bind(self, table: Table, request: Request) -> bytes:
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
        old = decode(stored_record(table, request).raw)
        await self._admission.validate(Attempt(user, "DELETE", table.resource, "", None, old))
        obj, options = decode(stored_record(table, request).raw), decode(request.body or b"{}")
        for field, expected in options.get("preconditions", {}).items():
            if obj["metadata"][field] != expected:
                raise _conflict(table.resource, request.name, f"Precondition failed: the {field} differs")
        self._storage.delete(table, obj, options.get("gracePeriodSeconds"))
        return b"{}"

    def _initialise(self, resource: Resource, obj: Json) -> None:
        metadata = obj["metadata"]
        for field in (*_SERVER_METADATA, "resourceVersion"):
            metadata.pop(field, None)
        if not metadata.get("name") and "generateName" in metadata:
            metadata["name"] = metadata["generateName"][:58] + "".join(self._rng.choices(_NAME_ALPHABET, k=5))
        metadata["uid"] = str(uuid.UUID(int=self._rng.getrandbits(128), version=4))
        metadata["creationTimestamp"] = self._clock.timestamp()
        if resource.schema:
            metadata["generation"] = 1
            if resource.has_status:
                obj.pop("status", None)
        elif resource.kind == "Pod":
            obj["status"] = {"phase": "Pending"}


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
    metadata = {key: value for key, value in sent["metadata"].items() if key not in _SERVER_METADATA}
    metadata |= {
        key: old["metadata"][key] for key in (*_SERVER_METADATA, "resourceVersion") if key in old["metadata"]
    }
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
