"""The kubelet's checkpoint, as a file."""

import os
import re
import tempfile
from base64 import b64encode
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.kubelet import checkpoint
from agent.kubelet.directory import KubeletDirectory
from agent.kubelet.ledger import Ledger
from agent.kubelet.wire.deviceplugin_pb2 import ContainerAllocateResponse

# As a kubelet 1.34.3 wrote it.
APP, INIT = (
    f"GPU-{n}_358cbc83"
    for n in ("2cac81b6-af3a-565c-59e4-84056ee909eb", "d45da81f-4896-b54d-71fd-d93536983378")
)
POOL = "cluster.gpu.deckhouse.io/t1b06b249-0"
WRITTEN = (
    '{"Data":{"PodDeviceEntries":[{"PodUID":"da7f4e6e-0180-4e42-a7aa-edf8239f2236","ContainerName":"app-0",'
    f'"ResourceName":"{POOL}","DeviceIDs":{{"-1":["{APP}"]}},"AllocResp":'
    '"CkIKFk5WSURJQV9WSVNJQkxFX0RFVklDRVMSKEdQVS0yY2FjODFiNi1hZjNhLTU2NWMtNTllNC04NDA1NmVlOTA5ZWI="},'
    '{"PodUID":"6ad88dbe-7f67-4c11-addb-795899e75cae","ContainerName":"init-0",'
    f'"ResourceName":"{POOL}","DeviceIDs":{{"-1":["{INIT}"]}},"AllocResp":'
    '"CkIKFk5WSURJQV9WSVNJQkxFX0RFVklDRVMSKEdQVS1kNDVkYTgxZi00ODk2LWI1NGQtNzFmZC1kOTM1MzY5ODMzNzg="}],'
    f'"RegisteredDevices":{{"{POOL}":["{APP}","{INIT}"]}}}},"Checksum":1668313770}}'
).encode()
EMPTY = b'{"Data":{"PodDeviceEntries":null,"RegisteredDevices":{}},"Checksum":0}'


@pytest.fixture
def directory(kubelet_dir):
    return with_checkpoint(kubelet_dir, WRITTEN)


def with_checkpoint(root, content):
    directory = KubeletDirectory(root, host_root=root)
    directory.plugins.mkdir(exist_ok=True)
    directory.registration.touch()
    directory.checkpoint.write_bytes(content)
    return directory


def ids(entries):
    return [unit for entry in entries for unit in entry.ids]


def test_a_real_checkpoint_is_intact_also_with_a_field_of_a_later_kubelet(directory):
    directory.checkpoint.write_bytes(WRITTEN[:-1] + b',"BootID":"b"}')
    read = checkpoint.read(directory)
    assert (read.intact, ids(read.entries), read.offered) == (True, [APP, INIT], {POOL: [APP, INIT]})


def test_ids_without_numa_nodes_are_read(directory):
    directory.checkpoint.write_bytes(WRITTEN.replace(b'{"-1":', b"").replace(b']},"Alloc', b'],"Alloc'))
    assert ids(checkpoint.read(directory).entries) == [APP, INIT]


@pytest.mark.parametrize(
    "content",
    [b"", b"{}", b"null", b'{"Data":{},"Checksum":1}', b"\0" * 99, b'{"x":' + b"[" * 10**6],
    ids=lambda content: repr(content[:12]),
)
def test_what_is_no_checkpoint_is_an_error_that_names_the_file(directory, content):
    directory.checkpoint.write_bytes(content)
    with pytest.raises(OSError, match="kubelet_internal_checkpoint is damaged"):
        checkpoint.read(directory)


def test_a_huge_file_and_a_pipe_are_refused_unread(directory):
    os.truncate(directory.checkpoint, 1 << 36)
    with pytest.raises(OSError, match="larger than 8 MiB"):
        checkpoint.read(directory)
    directory.checkpoint.unlink()
    os.mkfifo(directory.checkpoint)
    with pytest.raises(OSError, match="not a plain file"):
        checkpoint.read(directory)


@given(st.integers(0, len(WRITTEN)), st.integers(0, 300), st.binary(max_size=2))
def test_no_damage_passes_as_intact_and_loses_a_gpu(at, cut, noise):
    with tempfile.TemporaryDirectory(dir="/tmp") as root, suppress(OSError):
        read = checkpoint.read(with_checkpoint(Path(root), WRITTEN[:at] + noise + WRITTEN[at + cut :]))
        assert not read.intact or ids(read.entries) == [APP, INIT]


def test_a_missing_file_means_no_pods_only_where_none_was_ever_seen(directory):
    ledger = Ledger(directory)
    directory.checkpoint.unlink()
    assert ledger.compare()[0].entries == ()
    directory.checkpoint.write_bytes(WRITTEN)
    ledger.keep(ledger.compare()[1], alive=())
    directory.checkpoint.unlink()
    with pytest.raises(FileNotFoundError, match="is missing"):
        Ledger(directory).compare()


def test_only_a_new_kubelet_can_have_forgotten_an_entry(directory):
    ledger = Ledger(directory)
    ledger.keep(ledger.compare()[1], alive=())
    directory.checkpoint.write_bytes(EMPTY)
    assert ledger.compare()[1].forgotten == ()
    os.utime(directory.registration, (1, 1))
    record = Ledger(directory).compare()[1]
    assert ids(record.forgotten) == [APP, INIT]
    ledger.keep(record, alive=[record.forgotten[1].pod_uid])
    assert ids(Ledger(directory).compare()[1].forgotten) == [INIT]


def test_what_a_forgotten_container_mounts_is_remembered_too(directory):
    answer = ContainerAllocateResponse(mounts=[{"host_path": "/cache"}]).SerializeToString()
    directory.checkpoint.write_bytes(re.sub(rb'"Ck[^"]+"', b'"%s"' % b64encode(answer), WRITTEN, count=1))
    ledger = Ledger(directory)
    ledger.keep(ledger.compare()[1], alive=())
    directory.checkpoint.write_bytes(EMPTY)
    os.utime(directory.registration, (1, 1))
    assert [entry.host_paths for entry in Ledger(directory).compare()[1].forgotten] == [("/cache",), ()]


def test_a_ledger_from_before_it_held_mounts_is_read(directory):
    directory.ledger.parent.mkdir()
    directory.ledger.write_text('{"kubelet": 1, "entries": [["uid", "a/b", ["GPU-a"]]], "forgotten": []}')
    assert ids(Ledger(directory).compare()[1].forgotten) == ["GPU-a"]


def test_a_damaged_or_unwritable_ledger_stops_nothing(directory):
    directory.ledger.mkdir(parents=True)
    ledger = Ledger(directory)
    assert ids(ledger.keep(ledger.compare()[1], alive=()).entries) == [APP, INIT]


def test_pods_are_named_by_their_log_folders_behind_a_link_too(directory):
    assert directory.pod_names(["u"]) == {}
    for folder in ("data/pods/team-a_job.1_u", "data/pods/lost+found", "var"):
        (directory.root / folder).mkdir(parents=True)
    (directory.root / "var/log").symlink_to("/data")
    assert directory.pod_names(["u", "v"]) == {"u": "team-a/job.1"}
