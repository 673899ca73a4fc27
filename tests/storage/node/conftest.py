from functools import partial

import pytest

from tests.storage.node.rig import running
from tests.support.opener import Opener


@pytest.fixture
def open_rig(host, open_lun, lun_file):
    return partial(running, host, open_lun, lun_file.parent)


@pytest.fixture
def rig(open_rig):
    return Opener(open_rig)
