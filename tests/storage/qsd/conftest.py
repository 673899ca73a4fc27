import pytest

from tests.storage.qsd.bench import Bench
from tests.support.opener import Opener


@pytest.fixture
def bench(host, lun_file):
    return Opener(lambda: Bench(host, lun_file.parent))
