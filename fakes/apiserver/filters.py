"""Label and field selectors in the API's query syntax."""

import re
from collections.abc import Iterator, Mapping

from gpuplane.api.selectors import Requirement
from gpuplane.kube.errors import api_error

# Labels and fields share one mapping for each object. No label's key can start with this.
FIELD = "."

_TERMS = re.compile(r",(?![^()]*\))")
_PRESENCE = re.compile(r"(!?)\s*([^\s!=(),]+)")
_EQUALITY = re.compile(r"([^\s!=(),]+)\s*(==|=|!=)\s*([^\s!=(),]*)")
_SET = re.compile(r"([^\s!=(),]+)\s+(in|notin)\s*\(([^()]*)\)")


class Filter:
    __slots__ = ("anchor", "only_anchor", "requirements")

    def __init__(self, *, namespace: str, labels: str, fields: str, selectable: tuple[str, ...]) -> None:
        self.requirements = [*parse_labels(labels), *_parse_fields(fields, selectable)]
        if namespace:
            self.requirements.append(Requirement(f"{FIELD}metadata.namespace", "In", (namespace,)))
        # One key and value that every match has, by which objects and watchers are indexed.
        self.anchor = next(
            ((r.key, r.values[0]) for r in self.requirements if r.operator == "In" and len(r.values) == 1),
            None,
        )
        self.only_anchor = len(self.requirements) == (self.anchor is not None)

    def matches(self, attributes: Mapping[str, str]) -> bool:
        for requirement in self.requirements:  # noqa: SIM110 - runs for each delivery
            if not requirement.matches(attributes):
                return False
        return True


def parse_labels(selector: str) -> Iterator[Requirement]:
    for term in map(str.strip, _TERMS.split(selector)) if selector.strip() else ():
        requirement = None
        if match := _PRESENCE.fullmatch(term):
            requirement = Requirement(match[2], "DoesNotExist" if match[1] else "Exists")
        elif match := _EQUALITY.fullmatch(term):
            requirement = Requirement(match[1], "NotIn" if match[2] == "!=" else "In", (match[3],))
        elif match := _SET.fullmatch(term):
            values = tuple(value.strip() for value in match[3].split(","))
            requirement = Requirement(match[1], "In" if match[2] == "in" else "NotIn", values)
        if requirement is None or any(requirement.problems()):
            raise api_error(400, "BadRequest", f"unable to parse requirement {term!r} of the label selector")
        yield requirement


def _parse_fields(selector: str, selectable: tuple[str, ...]) -> Iterator[Requirement]:
    for term in filter(None, selector.split(",")):
        match = _EQUALITY.fullmatch(term)
        if not match or match[1] not in ("metadata.name", "metadata.namespace", *selectable):
            raise api_error(400, "BadRequest", f"field label not supported: {term}")
        yield Requirement(FIELD + match[1], "NotIn" if match[2] == "!=" else "In", (match[3],))
