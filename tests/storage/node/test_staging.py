import pytest

from agent.storage.catalog.model import Attachment, Export
from agent.storage.export.plan import Plan
from agent.storage.lun.errors import NewerFormat
from agent.storage.node import staging
from agent.storage.node.staging import Staging, Target

BLOCK = Attachment(block=True)
NOTE = Staging(1, "v", "/s", BLOCK, BLOCK, Plan(Export.NBD, True), (), "/dev/dm-3", {"/t": Target(False, 7)})
VERSION_1 = (
    '{"version":1,"volume":"v","path":"/s","asked":{"block":true},"attachment":{"block":true},'
    '"plan":{"export":"nbd","multipath":true},"device":"/dev/dm-3","targets":{"/t":{"read_only":false,"mode":7}}}'
)


def test_an_upgraded_driver_reads_the_notes_of_the_first_and_refuses_those_of_a_later_one(tmp_path):
    staging.save(tmp_path / "v", NOTE)
    (tmp_path / "v/staging.json").write_text(VERSION_1)
    assert staging.recover(tmp_path) == [NOTE]

    (tmp_path / "v/staging.json").write_text(VERSION_1.replace(":1,", ":2,"))
    with pytest.raises(NewerFormat, match="version 2"):
        staging.recover(tmp_path)


def test_nothing_is_staged_after_the_node_has_restarted(tmp_path):
    staging.save(tmp_path / "v", NOTE)
    [boot] = (tmp_path / "v").glob("boot-*")
    boot.rename(boot.with_name("boot-earlier"))
    assert staging.recover(tmp_path) == []
    assert list(tmp_path.iterdir()) == []
