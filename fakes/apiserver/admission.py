"""Admission as the real server runs it: from the webhook configurations and policies that are stored."""

import asyncio
import base64
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from fakes.apiserver.cel import CelError, Expression
from fakes.apiserver.lag import Lag
from fakes.apiserver.patches import apply_patch
from fakes.apiserver.record import decode, encode
from fakes.apiserver.resources import Json, Resource
from gpuplane.api.selectors import LabelSelector
from gpuplane.kube.errors import ApiError, api_error
from gpuplane.kube.transport import JSON_PATCH, Request

# A webhook server: it takes a path and an AdmissionReview, and returns one.
Service = Callable[[str, bytes], Awaitable[bytes]]

# Another write can land while a verdict is on its way back, as on a network.
WEBHOOK_SECONDS = 0.001

_CODES = {"Forbidden": 403, "Unauthorized": 401, "Invalid": 422}

# Several gates state the same condition, and can share its answers.
_expression = lru_cache(maxsize=256)(Expression)


class User(NamedTuple):
    name: str
    extra: Mapping[str, list[str]] | None = None


class Attempt:
    """One write, as admission sees it. `variables` are CEL's, with the objects as JSON."""

    __slots__ = ("namespace", "variables")

    def __init__(
        self,
        user: User,
        operation: str,
        resource: Resource,
        request: Request,
        new: bytes | None,
        old: bytes | None,
        *,
        name: str = "",
    ) -> None:
        """`name` is the object's, where the request's path has none."""
        group, version = resource.group, resource.version
        described: Json = {
            "dryRun": "dryRun" in request.query,
            "kind": {"group": group, "version": version, "kind": resource.kind},
            "resource": {"group": group, "version": version, "resource": resource.plural},
            "operation": operation,
            "userInfo": {"username": user.name, "extra": user.extra}
            if user.extra
            else {"username": user.name},
        }
        if request.subresource:
            described["subResource"] = request.subresource
        if name := name or request.name:
            described["name"] = name
        self.namespace = request.namespace if resource.namespaced else None
        if self.namespace:
            described["namespace"] = self.namespace
        self.variables: Json = {"object": new, "oldObject": old, "request": described}


class _Gate:
    """What a webhook and a policy have in common: which requests they see."""

    def __init__(self, name: str, config: Json, scope: Json, rules: list[Json]) -> None:
        self.name = name
        self.config = config
        self.fails_closed = config.get("failurePolicy", "Fail") == "Fail"
        self._rules = rules
        self._namespaces = msgspec.convert(scope.get("namespaceSelector", {}), LabelSelector)
        self._objects = msgspec.convert(scope.get("objectSelector", {}), LabelSelector)
        self._any_namespace, self._any_object = self._namespaces.empty, self._objects.empty
        self._conditions = [_expression(c["expression"]) for c in config.get("matchConditions", ())]

    def covers(self, resource: Resource, subresource: str, operation: str) -> bool:
        plural = resource.plural
        spellings = {f"{plural}/{subresource}", f"*/{subresource}"} if subresource else {plural, "*"}
        spellings |= {f"{plural}/*", "*/*"}
        return any(
            not spellings.isdisjoint(rule["resources"])
            and not {"*", resource.group}.isdisjoint(rule["apiGroups"])
            and not {"*", operation}.isdisjoint(rule["operations"])
            for rule in self._rules
        )

    def selects(self, attempt: Attempt, namespace_labels: Mapping[str, str] | None) -> bool:
        if not (
            namespace_labels is None or self._any_namespace or self._namespaces.matches(namespace_labels)
        ):
            return False
        variables = attempt.variables
        if not self._any_object and not any(
            raw and self._objects.matches(decode(raw)["metadata"].get("labels", {}))
            for raw in (variables["object"], variables["oldObject"])
        ):
            return False
        for condition in self._conditions:  # noqa: SIM110 - runs for most writes
            if not condition.evaluate(variables):
                return False
        return True


class _Policy(_Gate):
    def __init__(self, name: str, spec: Json) -> None:
        super().__init__(name, spec, spec["matchConstraints"], spec["matchConstraints"]["resourceRules"])
        self._validations = [
            (_expression(v["expression"]), _expression(v["messageExpression"]), v.get("reason", "Invalid"))
            for v in spec["validations"]
        ]

    def enforce(self, attempt: Attempt, namespace_labels: Mapping[str, str] | None) -> None:
        try:
            if self.selects(attempt, namespace_labels):
                for expression, message, reason in self._validations:
                    if expression.evaluate(attempt.variables) is not True:
                        raise self._denial(reason, message.evaluate(attempt.variables))
        except CelError as error:
            if self.fails_closed:
                raise self._denial("Invalid", str(error)) from error

    def _denial(self, reason: str, message: str) -> ApiError:
        return api_error(
            _CODES[reason], reason, f"ValidatingAdmissionPolicy '{self.name}' denied request: {message}"
        )


class Chain(NamedTuple):
    mutating: list[_Gate]
    policies: list[_Policy]
    validating: list[_Gate]

    @property
    def judges(self) -> bool:
        return bool(self.policies or self.validating)


class Admission:
    def __init__(
        self, *, stored: Callable[[str], Iterable[Json]], namespace_labels: Callable[[str], Mapping[str, str]]
    ) -> None:
        self.services: dict[tuple[str, str], Service] = {}
        self._stored = stored
        self._namespace_labels = namespace_labels
        self._all: Chain | None = None
        self._chains: dict[tuple[Resource, str, str], Chain] = {}
        self._reviews = 0
        self._way_back = Lag(WEBHOOK_SECONDS)

    def reload(self) -> None:
        self._all = None
        self._chains.clear()

    async def mutate(self, chain: Chain, attempt: Attempt) -> Json:
        """The object, patched. A webhook that asks is called again if a later one changed the object."""
        called: list[_Gate] = []
        outdated: list[_Gate] = []
        for webhook in chain.mutating:
            if await self._mutate_by(webhook, attempt):
                outdated = list(called)
            if webhook.config.get("reinvocationPolicy") == "IfNeeded":
                called.append(webhook)
        for webhook in outdated:
            await self._mutate_by(webhook, attempt)
        return decode(attempt.variables["object"])

    async def validate(self, chain: Chain, attempt: Attempt) -> None:
        for policy in chain.policies:
            policy.enforce(attempt, self._labels(attempt))
        for webhook in chain.validating:
            await self._call(webhook, attempt)

    async def _mutate_by(self, webhook: _Gate, attempt: Attempt) -> bool:
        patch = (await self._call(webhook, attempt)).get("patch")
        if patch:
            patched = apply_patch(decode(attempt.variables["object"]), base64.b64decode(patch), JSON_PATCH)
            attempt.variables["object"] = encode(patched)
        return bool(patch)

    def _labels(self, attempt: Attempt) -> Mapping[str, str] | None:
        return None if attempt.namespace is None else self._namespace_labels(attempt.namespace)

    async def _call(self, webhook: _Gate, attempt: Attempt) -> Json:
        try:
            if not webhook.selects(attempt, self._labels(attempt)):
                return {}
            response = await self._exchange(webhook, attempt)
        except Exception as error:  # Whatever goes wrong in a webhook, its caller sees a failed call.
            if not webhook.fails_closed:
                return {}
            raise api_error(
                500, "InternalError", f'failed calling webhook "{webhook.name}": {error!r}'
            ) from error
        if not response["allowed"]:
            status = response.get("status", {})
            message = f'admission webhook "{webhook.name}" denied the request: {status.get("message", "")}'
            raise api_error(status.get("code", 400), status.get("reason", ""), message)
        return response

    async def _exchange(self, webhook: _Gate, attempt: Attempt) -> Json:
        address = webhook.config["clientConfig"]["service"]
        service = self.services.get((address["namespace"], address["name"]))
        if service is None:
            raise ConnectionError(f"no endpoints available for service {address['name']}")
        self._reviews += 1
        uid = str(self._reviews)
        request = {"uid": uid, **attempt.variables["request"]}
        for name in ("object", "oldObject"):
            request[name] = msgspec.Raw(attempt.variables[name] or b"null")
        review = encode({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request})
        async with asyncio.timeout(webhook.config.get("timeoutSeconds", 10)):
            response: Json = decode(await service(address["path"], review))["response"]
            await self._way_back.passed()
        if response["uid"] != uid:
            raise ValueError("the response is for another request")
        return response

    def chain(self, resource: Resource, subresource: str, operation: str) -> Chain:
        key = resource, subresource, operation
        if key not in self._chains:
            self._all = self._all or self._load()
            gates: list[Any] = [[gate for gate in group if gate.covers(*key)] for group in self._all]
            self._chains[key] = Chain(*gates)
        return self._chains[key]

    def _load(self) -> Chain:
        def webhooks(plural: str) -> list[_Gate]:
            return [
                _Gate(w["name"], w, w, w["rules"])
                for config in self._stored(plural)
                for w in config["webhooks"]
            ]

        bindings = [binding["spec"] for binding in self._stored("validatingadmissionpolicybindings")]
        bound = {spec["policyName"] for spec in bindings if "Deny" in spec["validationActions"]}
        policies = {p["metadata"]["name"]: p["spec"] for p in self._stored("validatingadmissionpolicies")}
        return Chain(
            webhooks("mutatingwebhookconfigurations"),
            [_Policy(name, spec) for name, spec in policies.items() if name in bound],
            webhooks("validatingwebhookconfigurations"),
        )
