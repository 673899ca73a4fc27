"""The published JSON Schema, against the loader."""

import json

import pytest
import yaml
from jsonschema import Draft7Validator
from typer.testing import CliRunner

from simulator.cli import app
from simulator.input_commands import SCHEMA_FILE
from simulator.scenario import catalog
from simulator.scenario.document import Document
from simulator.scenario.schema import schema_text
from simulator.scenario.source import ScenarioError

SCHEMA = json.loads(SCHEMA_FILE.read_text())
VALIDATOR = Draft7Validator(SCHEMA)
FLEET = "fleet: [{model: L4}]\n"


def test_the_committed_schema_is_what_the_types_give_and_the_command_prints():
    assert SCHEMA_FILE.read_text() == schema_text(), "run `make generate`"
    assert CliRunner().invoke(app, ["schema"]).stdout == schema_text()
    Draft7Validator.check_schema(SCHEMA)


def test_every_key_has_a_description():
    mappings = {"Scenario": SCHEMA, **SCHEMA["definitions"]}
    assert not [
        f"{name}.{key}"
        for name, mapping in mappings.items()
        for key, described in mapping.get("properties", {}).items()
        if not described.get("description")
    ]


@pytest.mark.parametrize("name", catalog.shipped())
def test_every_shipped_scenario_is_valid(name):
    VALIDATOR.validate(yaml.safe_load(catalog.shipped()[name].read_text()))


GOOD = [
    *(f"workloads: [{{start: {time}}}]" for time in ("0", "1.5", "90s", "5m", "2 H", ".5d", "1e3", "'7'")),
    "workloads: [{duration: null}]",
    "workloads: [{interval: {distribution: exponential, mean: 5m}}]",
    "workloads: [{duration: {distribution: lognormal, median: 1h, sigma: 2, max: 1d}}]",
    "workloads:",
    "pools: [{name: 7, resource: {unit: MIG, migProfile: 1g.10gb+me}, scheduling: null}]",
    "pools: [{name: p, deviceSelector: {include: {pciDevices: [2330], migCapable: true}}}]",
    "models: [{name: H20, memoryGiB: 96, migLike: H200}]\nmanifests: [a.yaml, folder]",
    "settings: {qps: 1.5, deviceApproval: {mode: Automatic}}",
    "faults: [{kind: xid, at: 5m, for: 30s}]\nexpect: {queueWait: {p95: 2m}, writes: 9}",
]
BAD = [
    *(
        f"workloads: [{{start: {time}}}]"
        for time in ("-1", "soon", "5 minutes", "1h30m", "[1]", "null", "true")
    ),
    "workloads: [{start: 99999999}]",
    "workloads: [{pods: 1.5}]",
    "workloads: [{units: 0}]",
    "workloads: [{interval: {mean: 5m}}]",
    "workloads: [{interval: {distribution: normal, mean: 5m}}]",
    "workloads: [{interval: {distribution: uniform, mean: 5m}}]",
    "workloads: {pool: p}",
    "pols: []",
    "pools: [{name: [p]}]",
    "pools: [{gpus: null}]",
    "pools: [{backend: MPS}]",
    "pools: [{resource: {slicesPerUnit: 2}}]",
    "models: [{memoryGiB: 96}]",
    "models: [{name: X, pciDevice: xyz}]",
    "manifests: a.yaml",
    "settings: {taintKey: a b}",
    "faults: [{kind: meteor}]",
    "expect: {converge: fast}",
]


@pytest.mark.parametrize(("text", "good"), [*((t, True) for t in GOOD), *((t, False) for t in BAD)])
def test_the_schema_and_the_loader_agree(write, text, good):
    try:
        loaded = bool(Document(write(FLEET + text)))
    except ScenarioError:
        loaded = False
    assert loaded == VALIDATOR.is_valid(yaml.safe_load(FLEET + text)) == good
