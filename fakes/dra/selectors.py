"""Which DeviceClasses select a device. Their own CEL decides; this module only spares it work."""

import re
from collections.abc import Iterator
from typing import Any

from fakes.apiserver.cel import CelError, Expression
from fakes.dra.kinds import Device, DeviceClass

# An attribute's domain, its name and a value.
Trait = tuple[str, str, Any]

_ATTRIBUTE = r'device\.attributes\["([^"]+)"\]\.(\w+)'
_EQUALITY = re.compile(rf'\s*(?:device\.driver|{_ATTRIBUTE})\s*==\s*"([^"\\]*)"\s*')


def traits(driver: str, device: Device) -> Iterator[Trait]:
    for qualified, typed in device.attributes.items():
        domain, _, name = qualified.rpartition("/")
        for value in typed.values():
            yield domain or driver, name, value


class ClassSelector:
    def __init__(self, device_class: DeviceClass) -> None:
        sources = [selector.cel.expression for selector in device_class.spec.selectors]
        self.name = device_class.metadata.name
        self.resource = device_class.spec.extended_resource_name
        self._expressions = [Expression(source) for source in sources]
        terms = [_EQUALITY.fullmatch(term) for source in sources for term in source.split("&&")]
        # If it only compares with constants: all that it reads, and so what each match has.
        self._needed: list[Trait] | None = None
        if all(terms):
            self._needed = [(term[1], term[2], term[3]) for term in terms if term and term[1]]

    @property
    def anchor(self) -> Trait | None:
        """Without it, a fleet's classes would each be tried on all of its devices."""
        return self._needed[0] if self._needed else None

    def selects(self, driver: str, device: Device) -> bool:
        attributes: dict[str, dict[str, Any]] = {}
        for trait in traits(driver, device):
            # Devices that agree in what is read share one evaluation.
            if self._needed is None or trait in self._needed:
                attributes.setdefault(trait[0], {})[trait[1]] = trait[2]
        variables = {"device": {"driver": driver, "attributes": attributes}}
        try:
            return all(expression.evaluate(variables) is True for expression in self._expressions)
        except CelError:
            return False
