"""Kubernetes label selectors, and the syntax of labels."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated

import msgspec

from gpuplane.api.model import Model, doc

DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
DNS_SUBDOMAIN = rf"{DNS_LABEL}(\.{DNS_LABEL})*"
LABEL_WORD = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
LABEL_KEY = rf"({DNS_SUBDOMAIN}/)?{LABEL_WORD}"

_key = re.compile(LABEL_KEY).fullmatch
_value = re.compile(f"({LABEL_WORD})?").fullmatch


def is_label_key(text: str) -> bool:
    return text.find("/") <= 253 and _key(text) is not None


def is_label_value(text: str) -> bool:
    return _value(text) is not None


class Requirement(Model, frozen=True):
    key: Annotated[str, doc("The label's key.")]
    operator: Annotated[str, doc("One of In, NotIn, Exists and DoesNotExist.")]
    values: Annotated[tuple[str, ...], doc("Needed for In and NotIn; empty otherwise.")] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        match self.operator:
            case "In":
                return labels.get(self.key) in self.values
            case "NotIn":
                return labels.get(self.key) not in self.values
            case "Exists":
                return self.key in labels
            case "DoesNotExist":
                return self.key not in labels
        return False

    def problems(self) -> Iterator[str]:
        if not is_label_key(self.key):
            yield f"{self.key!r} is not a valid label key"
        if self.operator in ("In", "NotIn"):
            if not self.values:
                yield f"operator {self.operator} on {self.key!r} needs at least one value"
        elif self.operator in ("Exists", "DoesNotExist"):
            if self.values:
                yield f"operator {self.operator} on {self.key!r} takes no values"
        else:
            yield f"operator {self.operator!r} is not one of In, NotIn, Exists and DoesNotExist"
        yield from (f"{v!r} is not a valid label value" for v in self.values if not is_label_value(v))


class LabelSelector(Model, frozen=True):
    match_labels: Annotated[dict[str, str], doc("Labels that must all be present, with these values.")] = (
        msgspec.field(default_factory=dict)
    )
    match_expressions: Annotated[tuple[Requirement, ...], doc("Requirements that must all hold.")] = ()

    @property
    def empty(self) -> bool:
        return not (self.match_labels or self.match_expressions)

    def matches(self, labels: Mapping[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(
            requirement.matches(labels) for requirement in self.match_expressions
        )

    def problems(self) -> Iterator[str]:
        for key, value in self.match_labels.items():
            yield from Requirement(key, "In", (value,)).problems()
        for requirement in self.match_expressions:
            yield from requirement.problems()
