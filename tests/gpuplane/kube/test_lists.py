"""However a list's body arrives, its pages hold the same items, and part of a body is never a list."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuplane.kube.errors import Unreachable
from gpuplane.kube.lists import split_list
from simulator.loop import run_virtually

# Kubernetes' own kinds begin with their metadata, and custom ones have their keys sorted.
OPENINGS = [{}, {"apiVersion": "gpu.deckhouse.io/v1alpha1", "kind": "GPUDevice"}]
TEXT = st.text('{}[],:"\\ \né', max_size=6) | st.sampled_from(['"items":[{"metadata":{', '},{"metadata":{'])


def body_of(items, opening):
    head, tail = {"kind": "List", "metadata": {"resourceVersion": "7"}}, {"items": items}
    document = tail | head if opening else head | tail
    return json.dumps(document, separators=(",", ":"), ensure_ascii=False).encode()


@st.composite
def lists(draw):
    opening = draw(st.sampled_from(OPENINGS))

    def item(inside):
        return st.builds(
            lambda name, spec: {**opening, "metadata": {"name": name}, "spec": spec}, TEXT, inside
        )

    def nested(inside):
        several = st.lists(item(inside), max_size=3)
        return item(inside) | several | st.fixed_dictionaries({"items": several})

    items = draw(st.lists(item(st.recursive(TEXT, nested, max_leaves=6)), max_size=8))
    return items, body_of(items, opening)


def split(body, sizes, cut_bytes):
    pages = []

    async def chunks():
        start = 0
        while start < len(body):
            for size in sizes:
                yield body[start : start + size]
                start += size

    async def collect():
        pages.extend([page async for page in split_list(chunks(), cut_bytes=cut_bytes)])

    run_virtually(collect())
    return pages


SIZES = st.lists(st.integers(1, 120), min_size=1, max_size=5)


@given(lists(), SIZES, st.integers(1, 300))
def test_the_pages_hold_each_item_once_and_in_order(listed, sizes, cut_bytes):
    items, body = listed
    pages = split(body, sizes, cut_bytes)
    assert [json.loads(bytes(item)) for page in pages for item in page.items] == items
    assert [page.metadata.resource_version for page in pages] == [""] * (len(pages) - 1) + ["7"]


@given(lists(), SIZES, st.integers(1, 300), st.data())
def test_a_truncated_body_is_never_taken_for_a_list(listed, sizes, cut_bytes, data):
    _, body = listed
    with pytest.raises(Unreachable, match="not a whole list"):
        split(body[: data.draw(st.integers(0, len(body) - 1))], sizes, cut_bytes)


@pytest.mark.parametrize("opening", OPENINGS)
def test_no_page_is_much_larger_than_the_cut(opening):
    alike = {**opening, "metadata": {"name": "inner"}}
    items = [{**opening, "metadata": {"name": str(n)}, "spec": [alike, alike]} for n in range(500)]
    pages = split(body_of(items, opening), [100], 2000)
    assert sum(len(page.items) for page in pages) == 500
    assert max(sum(map(len, page.items)) for page in pages) < 3000


@pytest.mark.parametrize("body", [b"<html>Sign in</html>", b"{}", b'{"metadata":{"resourceVersion":"\xff"}}'])
def test_another_answer_is_no_list(body):
    with pytest.raises(Unreachable, match="not a whole list"):
        split(body, [10], 10)
