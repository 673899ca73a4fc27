import errno
import os
import stat
from pathlib import Path

import pytest

from agent.checkpoint.directory import MANIFEST, UNFINISHED, draft, open_checkpoint
from agent.checkpoint.errors import BadInput, CheckpointError, Damaged, Untrusted
from tests.checkpoint.samples import CONTENTS, fill, manifest_of, write_checkpoint

NOBODY = 65534
PARTS = "..", ".", MANIFEST, "host", "host/pages-1.img", "device", "device/7-1"
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give a file away")


@pytest.fixture
def saved(tmp_path):
    return write_checkpoint(tmp_path / "saved")


def test_a_checkpoint_is_its_owners_alone_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        (tmp_path / "saved").mkdir(0o755)
        saved = write_checkpoint(tmp_path / "saved")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (saved, *saved.rglob("*"))} == {0o700, 0o600}
    assert open_checkpoint(saved).manifest == manifest_of()


def test_nothing_is_valid_until_it_is_published(tmp_path):
    with draft(tmp_path / "saved") as unfinished:
        fill(unfinished.path)
        with pytest.raises(Damaged, match="its save has not finished"):
            open_checkpoint(unfinished.path)
    assert list(tmp_path.iterdir()) == []


def test_all_is_on_the_disk_before_the_manifest_appears(tmp_path, monkeypatch):
    saved, synced = tmp_path / "saved", []

    def fsync(descriptor):
        name = os.path.relpath(os.readlink(f"/proc/self/fd/{descriptor}"), saved)  # noqa: PTH115
        synced.append((name, (saved / MANIFEST).exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    write_checkpoint(saved)
    assert {name for name, valid in synced if not valid} == {
        *CONTENTS,
        UNFINISHED,
        "host",
        "device",
        ".",
        "..",
    }
    assert synced[-1] == (".", True)


@pytest.mark.parametrize("failing", range(9))
def test_a_sync_that_fails_leaves_the_users_empty_directory_and_nothing_else(tmp_path, monkeypatch, failing):
    calls = iter(range(9))

    def fsync(_):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="full"):
        write_checkpoint(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_save_takes_over_what_a_killed_one_left(tmp_path):
    (tmp_path / "host").mkdir()
    (tmp_path / "host/pages-9.img").touch()
    (tmp_path / UNFINISHED).write_text("half a manif")
    assert open_checkpoint(write_checkpoint(tmp_path)).manifest == manifest_of()


def test_two_saves_cannot_share_a_directory(tmp_path):
    with draft(tmp_path) as first:
        fill(first.path)
        with pytest.raises(CheckpointError, match="another save is writing"):
            write_checkpoint(tmp_path)
        first.publish(manifest_of())
    assert open_checkpoint(tmp_path).manifest == manifest_of()


def test_a_draft_that_is_discarded_twice_spares_the_next_save_to_its_name(tmp_path):
    with draft(tmp_path / "saved") as first:
        first.discard()
        with draft(tmp_path / "saved") as second:
            fill(second.path)
            first.discard()
            second.publish(manifest_of())
    assert open_checkpoint(tmp_path / "saved").manifest == manifest_of()


def test_a_save_never_replaces_a_checkpoint(saved):
    with pytest.raises(BadInput, match="already holds a checkpoint"):
        write_checkpoint(saved, criu="9")
    assert open_checkpoint(saved).manifest == manifest_of()


@pytest.mark.parametrize("names", [["notes"], ["host"], [UNFINISHED, "notes"]])
def test_a_save_leaves_a_directory_with_other_files_as_it_is(tmp_path, names):
    tmp_path.chmod(0o755)
    for name in names:
        (tmp_path / name).write_text("mine")
    with pytest.raises(BadInput, match="is not empty"):
        write_checkpoint(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(names, "mine")
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755


@pytest.mark.parametrize("use", [open_checkpoint, write_checkpoint])
@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("no/such", "No such file"),
        ("file", "not a directory"),
        ("file/below", "Not a directory"),
        ("dangling", "No such file"),
        ("loop", "Too many levels"),
        ("x" * 300, "too long"),
    ],
    ids=lambda value: value[:10],
)
def test_a_path_that_leads_nowhere_is_bad_input(tmp_path, use, name, reason):
    (tmp_path / "file").touch()
    (tmp_path / "dangling").symlink_to("nothing")
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(BadInput, match=reason):
        use(tmp_path / name)


@pytest.mark.parametrize("bit", [stat.S_IWGRP, stat.S_IWOTH])
@pytest.mark.parametrize("part", PARTS)
def test_a_checkpoint_that_others_may_write_is_refused(saved, part, bit):
    (saved / part).chmod((saved / part).stat().st_mode | bit)
    with pytest.raises(Untrusted, match=f"^{(saved / part).resolve()} is writable by other users"):
        open_checkpoint(saved)


@as_root
@pytest.mark.parametrize("part", PARTS)
def test_a_checkpoint_of_another_user_is_refused(saved, part):
    os.chown(saved / part, NOBODY, -1)
    with pytest.raises(Untrusted, match=f"^{(saved / part).resolve()} belongs to user {NOBODY}"):
        open_checkpoint(saved)


def test_a_checkpoint_may_lie_in_a_directory_like_tmp_but_not_be_one(saved):
    saved.parent.chmod(0o1777)
    assert open_checkpoint(saved).path == saved
    saved.chmod(0o1777)
    with pytest.raises(Untrusted):
        open_checkpoint(saved)


def test_a_save_refuses_a_place_from_which_a_restore_would_refuse_it(tmp_path):
    tmp_path.chmod(0o777)
    with pytest.raises(Untrusted, match="mode 777"):
        write_checkpoint(tmp_path / "saved")
    assert list(tmp_path.iterdir()) == []


def test_links_are_followed_once_so_that_changing_one_later_changes_nothing(saved, monkeypatch):
    (saved.parent / "links").mkdir()
    (saved.parent / "links/latest").symlink_to("../saved")
    (saved.parent / "links/absolute").symlink_to(saved.parent / "links/latest")
    monkeypatch.chdir(saved.parent / "links")
    assert open_checkpoint(saved.with_name("links") / "absolute").path == saved
    assert open_checkpoint(Path("latest/host/..")).path == saved


@as_root
def test_another_users_link_is_not_followed(saved):
    saved.parent.chmod(0o1777)
    (link := saved.with_name("latest")).symlink_to(saved)
    os.lchown(link, NOBODY, -1)
    with pytest.raises(Untrusted, match="latest belongs to user"):
        open_checkpoint(link)


def replace_with_link(path):
    path.symlink_to(path.rename(path.parents[1] / "elsewhere"))


def replace_with_pipe(path):
    path.unlink()
    os.mkfifo(path, 0o600)


@pytest.mark.parametrize(
    ("name", "harm", "reason"),
    [
        ("host/pages-1.img", os.unlink, "pages-1.img: No such file"),
        ("device/7-1", lambda path: os.truncate(path, 5), "has 5 bytes, not 63"),
        ("host/extra.img", lambda path: path.touch(), "extra.img is not in the manifest"),
        ("host/pages-1.img", replace_with_link, "not a regular file"),
        ("host", replace_with_link, "not a directory"),
        (MANIFEST, replace_with_link, "not a regular file"),
        (MANIFEST, replace_with_pipe, "not a regular file"),
        (MANIFEST, os.unlink, "it has no manifest.json"),
        (MANIFEST, lambda path: os.truncate(path, 2**40), "larger than 16 MiB"),
    ],
)
def test_files_that_differ_from_the_manifest_are_refused_by_name(saved, name, harm, reason):
    harm(saved / name)
    with pytest.raises(Damaged, match=reason):
        open_checkpoint(saved)
