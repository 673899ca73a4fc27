"""Every later release must read version-1.json, so that file is never edited."""

import json
from pathlib import Path

import pytest

from agent.storage.catalog import layers, merging
from agent.storage.catalog.keeper import decode, encode
from agent.storage.catalog.model import Attachment, Export
from agent.storage.lun.errors import NewerFormat

SAMPLE = Path(__file__).with_name("version-1.json").read_bytes()


def named(*serials):
    return tuple(f"layer-5eed1e55-{serial}" for serial in serials)


def test_a_version_1_catalog_means_what_it_meant():
    catalog = decode(SAMPLE)
    machine, restored = catalog.volumes.values()

    assert catalog.chain_of(machine.id) == named(2, 4, 8)
    assert catalog.chain_of(restored.id) == named(2, 6)
    assert (machine.export, restored.export) == (Export.VHOST_USER, Export.AUTO)
    assert restored.attachments == {
        "node-b": Attachment(block=False, multi_node=False, read_only=True, fs_type="xfs")
    }
    assert (restored.contents.raw, catalog.layers[machine.head].untouched) == (False, False)
    assert merging.folds(catalog) == [merging.Stream(named(4), machine.id, machine.head)]
    assert layers.removable(catalog) == [*named(1)]
    assert catalog.new_id("vol")[1] == "vol-5eed1e55-12"


def test_writing_it_back_loses_nothing():
    assert json.loads(encode(decode(SAMPLE))) == json.loads(SAMPLE)


@pytest.mark.parametrize("known", [b'"nodes"', b'"untouched"', b'"vhost-user"'])
def test_what_a_later_release_added_is_refused_rather_than_dropped(known):
    with pytest.raises(NewerFormat, match=r"novel.*upgrade the driver"):
        decode(SAMPLE.replace(known, b'"novel"'))
