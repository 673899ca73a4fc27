"""Whether an answer is the right one."""

from collections.abc import Iterator
from typing import Any

import jsonpatch
import jsonpointer
import msgspec

from simulator.loadtest.cases import Case, Json


class _Status(msgspec.Struct, frozen=True):
    code: int = 0
    message: str = ""


class _Response(msgspec.Struct, rename="camel"):
    uid: str
    allowed: bool
    status: _Status = _Status()
    warnings: tuple[str, ...] = ()
    patch_type: str = ""
    patch: bytes = b""


class _Answer(msgspec.Struct, rename="camel"):
    api_version: str
    kind: str
    response: _Response


_decode_answer = msgspec.json.Decoder(_Answer).decode


class Examiner:
    """Checks the answers to one case."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self._right: _Answer | None = None

    def fault(self, uid: str, body: bytes) -> str | None:
        """What is wrong with the answer, if anything."""
        try:
            answer = _decode_answer(body)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            return f"the answer is no AdmissionReview: {error}"
        if answer.response.uid != uid:
            return "the answer has another review's uid"
        answer.response.uid = ""
        # Applying a patch costs more than sending the review, and an equal answer has an equal effect.
        if answer == self._right:
            return None
        fault = next(self._faults(answer), None)
        if fault is None:
            self._right = answer
        return fault

    def _faults(self, answer: _Answer) -> Iterator[str]:
        response, expected = answer.response, self.case.expected
        if (answer.api_version, answer.kind) != ("admission.k8s.io/v1", "AdmissionReview"):
            yield f"the answer is a {answer.kind} of {answer.api_version}"
        if response.allowed and expected.denial:
            yield "admitted, and should be denied"
        if not response.allowed:
            if not expected.denial:
                yield f"denied, and should be admitted: {response.status.message}"
            for phrase in expected.denial:
                if phrase not in response.status.message:
                    yield f"denied without saying {phrase!r}: {response.status.message}"
            if response.status.code != 403:
                yield f"denied with the code {response.status.code}, and not 403"
        warnings = " ".join(response.warnings)
        if warnings and not expected.warning:
            yield f"a warning that is not due: {warnings}"
        yield from (f"no warning says {phrase!r}" for phrase in expected.warning if phrase not in warnings)
        if response.patch and response.patch_type != "JSONPatch":
            yield "the patch lacks the patchType JSONPatch"
        if response.patch or expected.labels or expected.spec:
            yield from self._patch_faults(response.patch or b"[]")

    def _patch_faults(self, patch: bytes) -> Iterator[str]:
        expected = self.case.expected
        wanted, patched = (msgspec.json.decode(self.case.request)["object"] for _ in range(2))
        if expected.labels:
            wanted["metadata"]["labels"] = expected.labels
        if expected.spec:
            wanted["spec"] |= expected.spec
        try:
            patched = jsonpatch.apply_patch(
                patched, msgspec.json.decode(patch, type=list[Json]), in_place=True
            )
        except (
            jsonpatch.JsonPatchException,
            jsonpointer.JsonPointerException,
            msgspec.DecodeError,
            TypeError,
        ) as error:
            yield f"the patch cannot be applied: {str(error)[:200]}"
        else:
            yield from _differences("object", patched, wanted)


def _differences(path: str, found: Any, wanted: Any) -> Iterator[str]:
    if found == wanted:
        return
    if isinstance(found, dict) and isinstance(wanted, dict):
        for key in found | wanted:
            yield from _differences(f"{path}.{key}", found.get(key), wanted.get(key))
    elif isinstance(found, list) and isinstance(wanted, list) and len(found) == len(wanted):
        for index, pair in enumerate(zip(found, wanted, strict=True)):
            yield from _differences(f"{path}[{index}]", *pair)
    else:
        yield f"after the patch, {path} is {_shown(found)}, and should be {_shown(wanted)}"


def _shown(value: Any) -> str:
    return "absent" if value is None else msgspec.json.encode(value).decode()
