import pytest

from agent.storage.export import loop
from agent.storage.lun.errors import StillOpen

pytestmark = pytest.mark.storage


async def test_a_device_that_may_go_at_any_moment_is_not_named_to_losetup_again(host, lun_file, monkeypatch):
    lun_file.write_bytes(bytes(4096))
    device = await loop.attach(host, lun_file)
    with device.open("rb"):
        with pytest.raises(StillOpen):
            await loop.detach(host, lun_file)
        monkeypatch.setattr(host, "run", lambda *command, **_: pytest.fail(f"ran {command}"))
        with pytest.raises(StillOpen):
            await loop.detach(host, lun_file)
    await loop.detach(host, lun_file)
    assert loop.on(lun_file) is None
