from fractions import Fraction
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuplane.api import crds, names
from gpuplane.api.conditions import Finding, set_condition
from gpuplane.api.core import PodSpec
from gpuplane.api.device import Hardware, MigSupport, MigType, Pci
from gpuplane.api.eligibility import hardware_problem
from gpuplane.api.pod_requests import pool_requests
from gpuplane.api.pool import Pool, PoolClaim
from gpuplane.api.quantity import parse_quantity
from gpuplane.api.selectors import DNS_SUBDOMAIN, is_label_value
from gpuplane.clock import Clock
from tests.support.manifests import container, pool


def test_the_crds_folder_is_what_the_types_generate():
    folder = Path(__file__).parents[3] / "crds"
    assert {path.name: path.read_text() for path in folder.iterdir()} == crds.files(), "run `make generate`"


def test_every_field_is_described_for_kubectl_explain():
    def undescribed(schema, path):
        for name, child in schema.get("properties", {}).items():
            if "description" not in child and name not in ("apiVersion", "kind", "metadata"):
                yield f"{path}.{name}"
            yield from undescribed(child.get("items", child), f"{path}.{name}")

    for crd in crds.definitions():
        assert list(undescribed(crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"], "")) == []


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1k", 1000),
        ("1e3", 1000),
        ("1E3", 1000),
        ("1Ki", 1024),
        ("+1", 1),
        ("0", 0),
        ("-1", -1),
        (2, 2),
        ("2E", 2 * 10**18),
        ("500m", Fraction(1, 2)),
        (".5", Fraction(1, 2)),
    ],
)
def test_quantities_are_read_as_kubernetes_reads_them(text, value):
    assert parse_quantity(text) == value


@pytest.mark.parametrize("text", ["", "k", "1K", "1 k", "1e", "1e99999999", "9" * 5000, "1/2"])
def test_what_is_not_a_quantity_is_refused(text):
    with pytest.raises(ValueError, match="not a quantity"):
        parse_quantity(text)


@given(st.text("0123456789.+-eEkmKi ", max_size=8))
def test_any_text_is_a_quantity_or_a_value_error(text):
    try:
        value = parse_quantity(text)
    except ValueError as error:
        assert "not a quantity" in str(error)
    else:
        assert isinstance(value, Fraction)


@given(
    st.lists(st.tuples(st.booleans(), st.integers(0, 9)), max_size=5),
    st.lists(st.integers(0, 9), min_size=1, max_size=3),
)
def test_the_effective_request_is_the_most_that_ever_runs_at_once(inits, apps):
    moments = [units + sum(u for sidecar, u in inits[:i] if sidecar) for i, (_, units) in enumerate(inits)]
    moments.append(sum(apps) + sum(units for sidecar, units in inits if sidecar))

    def asking(units, sidecar=False):
        return container(
            {"gpu.deckhouse.io/p": str(units), "cpu": "1"}, restartPolicy="Always" if sidecar else ""
        )

    spec = {"initContainers": [asking(u, s) for s, u in inits], "containers": [asking(u) for u in apps]}
    expected = {PoolClaim("p", cluster=False): max(moments)} if max(moments) else {}
    assert pool_requests(msgspec.convert(spec, PodSpec)) == expected


@given(
    st.from_regex(DNS_SUBDOMAIN, fullmatch=True).map(lambda part: ".".join([part] * 30)[:253].rstrip(".-"))
)
def test_a_long_node_name_gives_valid_and_distinct_names(node):
    assert is_label_value(names.node_label_value(node))
    assert len(names.device_name(node, "0000:1a:00.0")) <= 253
    assert names.node_label_value(node + "a") != names.node_label_value(node + "b")


A30 = Hardware(
    Pci("0000:1a:00.0", "10de", "20b7"),
    "GPU-1",
    "NVIDIA A30",
    1,
    MigSupport(True, ("1g.6gb",), (MigType("1g.6gb", 4),)),
)


@pytest.mark.parametrize(
    ("selector", "suits"),
    [
        ({}, True),
        ({"include": {"products": [], "pciDevices": ["20B7", "2330"], "migCapable": True}}, True),
        ({"include": {"inventoryIDs": ["id"], "migProfiles": ["1g.6gb", "7g.80gb"]}}, True),
        ({"include": {"pciVendors": ["10de"], "products": ["NVIDIA H200"]}}, False),
        ({"include": {"migCapable": False}}, False),
        ({"exclude": {"products": ["NVIDIA H200"], "migCapable": False}}, True),
        ({"exclude": {"products": ["NVIDIA H200"], "inventoryIDs": ["id"]}}, False),
        ({"include": {"pciVendors": ["10de"]}, "exclude": {"migProfiles": ["1g.6gb"]}}, False),
    ],
)
def test_include_needs_every_field_and_exclude_any(selector, suits):
    candidate = msgspec.convert(pool("p", deviceSelector=selector), Pool)
    assert (hardware_problem(A30, "id", candidate) is None) == suits


def test_a_conditions_time_moves_only_with_its_status():
    early, late = Clock(now=lambda: 0), Clock(now=lambda: 60)
    first = set_condition((), "A", Finding(False, "X"), 1, early)
    assert set_condition(first, "A", Finding(False, "X"), 1, late) is first
    [reworded] = set_condition(first, "A", Finding(False, "Y"), 2, late)
    assert (reworded.last_transition_time, reworded.observed_generation) == ("1970-01-01T00:00:00Z", 2)
    assert (
        set_condition(first, "A", Finding(True, "X"), 1, late)[0].last_transition_time
        == "1970-01-01T00:01:00Z"
    )
    assert set_condition(first, "A", None, 1, late) == ()
