import pytest

from agent.storage.catalog.model import Attachment, Export
from agent.storage.errors import WrongState
from agent.storage.export.plan import Kernel, Plan, choose

ONE, TWO = Attachment(block=True), Attachment(block=True, multi_node=True)
ALL = Kernel((Export.VDUSE, Export.NBD, Export.FUSE), multipath=True)
BARE = Kernel((Export.FUSE,), multipath=False)


@pytest.mark.parametrize(
    ("kernel", "wanted", "attachment", "plan"),
    [
        (ALL, Export.AUTO, TWO, Plan(Export.VDUSE, multipath=True)),
        (Kernel(ALL.exports[1:], multipath=True), Export.AUTO, ONE, Plan(Export.NBD, multipath=True)),
        (ALL, Export.FUSE, ONE, Plan(Export.FUSE, multipath=True)),
        (BARE, Export.AUTO, ONE, Plan(Export.FUSE)),
        (BARE, Export.AUTO, TWO, Plan(Export.FUSE, anchored=True)),
        (ALL, Export.FUSE, TWO, Plan(Export.FUSE, anchored=True)),
        (ALL, Export.VHOST_USER, ONE, Plan(Export.VHOST_USER)),
        (ALL, Export.VHOST_USER, TWO, Plan(Export.VHOST_USER, anchored=True)),
    ],
)
def test_a_volume_gets_the_best_export_and_one_for_two_nodes_can_always_pause(
    kernel, wanted, attachment, plan
):
    assert choose(kernel, wanted, attachment) == plan


def test_an_export_that_the_node_lacks_is_refused_with_what_it_needs():
    with pytest.raises(WrongState, match="needs the modules vduse"):
        choose(BARE, Export.VDUSE, ONE)
