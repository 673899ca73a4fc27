"""HAMi-core's files, on a disk and in the simulator's memory."""

import asyncio
import os
import shutil
import stat
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from agent.doctor import checks
from agent.engines.hami import folder
from agent.engines.hami.folder import HamiFolder
from agent.kubelet.directory import KubeletDirectory
from agent.obstacle import Obstacle
from fakes.hami import MemoryFiles
from fakes.nvml.backend import open_hardware

# Real threads need a real loop.
pytestmark = pytest.mark.sockets

ON_NODE = Path("/opt/hami/libvgpu.so")


def shared_library():
    """Any will do, and this process has the C library mapped."""
    return Path(next(word for word in Path("/proc/self/maps").read_text().split() if "/libc.so" in word))


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "LOOK_SECONDS", 0.001)
    library = tmp_path / "host" / ON_NODE.relative_to("/")
    library.parent.mkdir(parents=True)

    def set_library(present):
        shutil.copyfile(shared_library(), library) if present else library.unlink()

    set_library(True)
    files = HamiFolder(tmp_path / "hami", library=ON_NODE, host_root=tmp_path / "host")
    return SimpleNamespace(files=files, library=library, set_library=set_library)


@pytest.fixture(params=["disk", "memory"])
def node(request):
    if request.param == "disk":
        return request.getfixturevalue("disk")
    files = MemoryFiles()
    return SimpleNamespace(files=files, set_library=files.set_library)


async def obstacle(files):
    with pytest.raises(Obstacle) as raised:
        await files.prepare()
    return raised.value.problem


async def test_each_container_has_its_own_files_until_they_are_removed(node):
    files = node.files
    assert await files.caches() == []
    with pytest.raises(OSError):
        files.create()
    await files.prepare()
    one, other = files.create(), files.create()
    assert set(one) & set(other) == {one.locks}
    assert sorted(await files.caches()) == sorted([one.cache, other.cache])
    for _ in range(2):
        await files.remove([one.cache])
        assert await files.caches() == [other.cache]


async def test_the_librarys_loss_and_its_return_are_noticed(node):
    await node.files.prepare()
    watch = asyncio.create_task(node.files.outdated())
    cache = node.files.create().cache
    assert await node.files.caches() == [cache] and not watch.done()
    node.set_library(False)
    await watch
    assert (await obstacle(node.files)).reason == "HAMiLibraryMissing"
    assert await node.files.caches() == [cache]
    node.set_library(True)
    await node.files.prepare()


def content_of(path):
    return Path(path).read_bytes()


def mode_of(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def inode_of(path):
    return Path(path).stat().st_ino


def cut_off(path):
    os.truncate(path, path.stat().st_size // 2)


def replaced_by(make):
    return lambda path: (path.unlink(), make(path))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "is not on the node"),
        (replaced_by(Path.mkdir), "is not a plain file"),
        (replaced_by(os.mkfifo), "is not a plain file"),
        (replaced_by(lambda path: path.symlink_to(path.name)), "cannot be read"),
        # It is on this machine, but not on the node.
        (replaced_by(lambda path: path.symlink_to(shared_library())), "is not on the node"),
        (lambda path: path.write_text(""), "is not a whole"),
        (lambda path: path.write_text("<html>" * 100), "is not a whole"),
        (cut_off, "is not a whole"),
        (lambda path: os.truncate(path, 65 << 20), "is larger than 64 MiB"),
    ],
)
async def test_what_no_loader_would_take_is_no_library(disk, damage, cause):
    damage(disk.library)
    problem = await obstacle(disk.files)
    assert problem.reason == "HAMiLibraryMissing" and f"{ON_NODE} {cause}" in problem.message
    assert not disk.files.root.exists()


async def test_an_absolute_link_is_followed_on_the_node(disk):
    disk.library.rename(disk.library.with_name("v2.so"))
    disk.library.symlink_to(ON_NODE.with_name("v2.so"))
    await disk.files.prepare()
    assert content_of(disk.files.create().library) == shared_library().read_bytes()


async def test_a_new_library_reaches_only_new_containers(disk):
    await disk.files.prepare()
    before, content = disk.files.create(), disk.library.read_bytes()
    disk.library.write_bytes(content + b"new")
    await disk.files.outdated()
    await disk.files.prepare()
    assert content_of(disk.files.create().library) == content + b"new"
    assert content_of(before.library) == content


async def test_a_library_that_is_kept_in_the_agents_folder_is_copied_once_and_left_alone(disk):
    files, before = HamiFolder(disk.library.parent, library=disk.library), disk.library.stat()
    await files.prepare()
    first = files.create()
    await files.prepare()
    assert inode_of(files.create().library) == inode_of(first.library) != inode_of(disk.library)
    assert disk.library.stat().st_ctime_ns == before.st_ctime_ns


async def test_any_user_of_a_container_can_use_the_files_and_no_user_of_the_node(disk):
    umask = os.umask(0o077)
    try:
        await disk.files.prepare()
        given = disk.files.create()
    finally:
        os.umask(umask)
    assert list(map(mode_of, given)) == [0o644, 0o644, 0o666, 0o777]
    for guard in (Path(given.cache).parents[1], Path(given.locks).parent):
        assert mode_of(guard) == 0o700


async def test_removal_follows_no_link_and_spares_what_is_not_a_containers(disk, tmp_path):
    await disk.files.prepare()
    own = Path(disk.files.create().cache).parent
    (own / "link").symlink_to(disk.library.parent)
    (own.parent / "notes").mkdir()
    (own.parent / ("0" * 16)).symlink_to(disk.library.parent)
    await disk.files.remove(await disk.files.caches())
    assert sorted(path.name for path in own.parent.iterdir()) == ["0" * 16, "notes"]
    assert disk.library.exists()


async def test_a_folder_that_was_wiped_or_cannot_be_written_is_reported_and_made_again(disk):
    await disk.files.prepare()
    shutil.rmtree(disk.files.root)
    disk.files.root.touch()
    await disk.files.outdated()
    assert (await obstacle(disk.files)).reason == "HAMiFilesUnavailable"
    disk.files.root.unlink()
    await disk.files.prepare()
    assert content_of(disk.files.create().preload) == b"/usr/local/vgpu/libvgpu.so\n"


async def test_a_file_system_that_hangs_holds_up_no_pass_for_good(disk, monkeypatch):
    stuck, calls = threading.Event(), []
    monkeypatch.setattr(folder, "PREPARE_SECONDS", 0.001)
    monkeypatch.setattr(HamiFolder, "_prepare", lambda _: (calls.append(1), stuck.wait()))
    try:
        for _ in range(2):
            assert "hangs" in (await obstacle(disk.files)).message
    finally:
        stuck.set()
    assert len(calls) <= 1


def test_the_doctor_checks_the_library_and_the_folder_and_makes_neither(disk, kubelet_dir):
    def results():
        backend = open_hardware("T4:1", SimpleNamespace(node="n1"))
        found = checks.examine(backend, KubeletDirectory(kubelet_dir), hami=disk.files)
        return {f.check: f.reason or f.result for f in found if f.check.startswith("hami-")}

    assert results() == {"hami-library": "ok", "hami-directory": "ok"}
    assert not disk.files.root.exists()
    disk.library.unlink()
    disk.files.root.touch()
    assert results() == {"hami-library": "HAMiLibraryMissing", "hami-directory": "HAMiFilesUnavailable"}
