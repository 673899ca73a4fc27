"""Parsers and short cuts inside the in-memory API server. tests/contract has its behaviour."""

import cel
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fakes.apiserver.cel import Expression
from fakes.apiserver.filters import parse_labels
from fakes.apiserver.record import encode
from fakes.apiserver.schema import Schema
from gpuplane.admission.manifests import admission_manifests
from gpuplane.api.selectors import Requirement
from gpuplane.kube.errors import ApiError

WORDS = st.sampled_from(["a", "in", "b-1", "notin"])
KEYS = WORDS | st.just("example.com/k")
REQUIREMENTS = st.builds(
    Requirement, KEYS, st.sampled_from(["Exists", "DoesNotExist"]), st.just(())
) | st.builds(
    Requirement, KEYS, st.sampled_from(["In", "NotIn"]), st.lists(WORDS, min_size=1, max_size=3).map(tuple)
)


@given(st.lists(REQUIREMENTS, max_size=4))
def test_a_selector_reads_back_as_it_was_written(requirements):
    forms = {"Exists": "{}", "DoesNotExist": "!{}", "In": "{} in ({})", "NotIn": "{} notin ({})"}
    text = ", ".join(forms[r.operator].format(r.key, ",".join(r.values)) for r in requirements)
    assert list(parse_labels(text)) == requirements


@given(st.text("ab=!(), in/", max_size=12))
def test_any_text_is_a_selector_or_a_bad_request(text):
    try:
        requirements = list(parse_labels(text))
    except ApiError as error:
        assert error.code == 400
    else:
        assert not any(problem for r in requirements for problem in r.problems())


def shipped_conditions():
    for item in admission_manifests():
        for holder in (*item.get("webhooks", ()), item.get("spec", {})):
            for rule in (*holder.get("matchConditions", ()), *holder.get("validations", ())):
                yield rule["expression"]


TAGS = st.dictionaries(
    st.sampled_from(["gpu.deckhouse.io/assignment", "gpu-control-plane.deckhouse.io/pool"]),
    st.sampled_from("01"),
)
CONTAINERS = st.lists(
    st.fixed_dictionaries({}, optional={"resources": st.fixed_dictionaries({}, optional={"limits": TAGS})}),
    max_size=2,
)
OBJECTS = st.fixed_dictionaries(
    {
        "metadata": st.fixed_dictionaries({}, optional={"labels": TAGS, "annotations": TAGS}),
        "spec": st.fixed_dictionaries({"containers": CONTAINERS}, optional={"initContainers": CONTAINERS}),
    }
)
SHIPPED = [Expression(source) for source in shipped_conditions()]


@given(OBJECTS, OBJECTS)
def test_narrowing_the_variables_never_changes_a_shipped_rules_answer(new, old):
    variables = {
        "object": new,
        "oldObject": old,
        "request": {"operation": "UPDATE", "userInfo": {"username": "u"}},
    }
    unparsed = variables | {"object": encode(new), "oldObject": encode(old)}
    answers = [cel.evaluate(e.source, variables) for e in SHIPPED]
    assert [e.evaluate(variables) for e in SHIPPED] == [e.evaluate(unparsed) for e in SHIPPED] == answers


def test_a_schema_keyword_that_would_not_be_enforced_is_refused():
    with pytest.raises(NotImplementedError, match="minLength"):
        Schema({"type": "string", "minLength": 1})
