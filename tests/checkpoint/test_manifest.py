import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.checkpoint import manifest as manifests
from agent.checkpoint.checksum import checksum, piece_hash
from agent.checkpoint.errors import CheckpointError, Damaged, Incompatible
from agent.checkpoint.manifest import Buffer, File, decode, encode
from tests.checkpoint.samples import manifest_of, process

SOUND = encode(manifest_of())


def sealed(manifest):
    """With a right checksum, which `encode` would refuse to give it."""
    body = msgspec.json.encode(manifest)
    seal = checksum([piece_hash(body, 0)]).encode()
    return b'{"format":"gpuplane-checkpoint","version":1,"checksum":"%b","checkpoint":%b}' % (seal, body)


@given(st.text())
def test_a_manifest_comes_back_as_it_was_written(command):
    manifest = manifest_of(processes=(process(7, command),))
    assert decode(encode(manifest)) == manifest


def test_indenting_a_manifest_does_not_damage_it():
    assert decode(json.dumps(json.loads(SOUND), indent=8).encode()) == manifest_of()


@given(st.integers(0, len(SOUND) - 1), st.integers(0, 255))
def test_a_changed_byte_is_refused_unless_it_changes_nothing(place, byte):
    try:
        manifest = decode(SOUND[:place] + bytes([byte]) + SOUND[place + 1 :])
    except (Damaged, Incompatible):
        return
    assert manifest == manifest_of()


@given(st.integers(0, len(SOUND) - 2))
def test_a_manifest_that_is_cut_short_is_damaged(length):
    with pytest.raises(Damaged, match="unreadable"):
        decode(SOUND[:length])


def test_a_later_format_asks_for_an_upgrade_whatever_else_it_holds():
    with pytest.raises(Incompatible, match=r"format version 2, .* upgrade gpuplane"):
        decode(b'{"format": "gpuplane-checkpoint", "version": 2, "checksum": []}')


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b'{"schemaVersion": 2}', "missing required field `format`"),
        (b"\xff\xfe", "unreadable"),
        (b'{"x":' + b"[" * 200_000, "nested too deeply"),
        (b" " * (manifests.MAX_BYTES + 1), "larger than 16 MiB"),
    ],
    ids=["another tool's", "binary", "deep", "large"],
)
def test_what_is_no_manifest_is_refused_with_the_reason(data, reason):
    with pytest.raises(Damaged, match=reason):
        decode(data)


@pytest.mark.parametrize("name", ["/etc/motd", "host/../x", "host/..", "host/a/b", "x/a", "host/a\n", ""])
def test_no_file_name_leads_out_of_the_two_folders(name):
    with pytest.raises(Damaged, match=r"files\[0\]\.name"):
        decode(sealed(manifest_of(buffers=(), files=(File(name, 0, "0" * 16),))))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"files": manifest_of().files * 2}, "lists the file host/core-7.img twice"),
        ({"gpus": ()}, "lacks the file, the GPU or the process"),
        ({"processes": (process(8),)}, "lacks the file, the GPU or the process"),
        ({"buffers": (Buffer(7, "GPU-0", 1, 1, "device/7-1"),)}, "lacks the file, the GPU or the process"),
        ({"buffers": ()}, "belongs to no buffer"),
        ({"processes": ()}, "length >= 1"),
    ],
)
def test_a_manifest_that_contradicts_itself_is_neither_read_nor_written(changes, reason):
    with pytest.raises(Damaged, match=reason):
        decode(sealed(manifest_of(**changes)))
    with pytest.raises(CheckpointError, match="could not be read back"):
        encode(manifest_of(**changes))


def test_a_checksum_depends_on_where_each_piece_lies_but_not_on_who_came_first():
    in_order = [piece_hash(b"a", 0), piece_hash(b"b", 1)]
    assert checksum(in_order) == checksum(reversed(in_order))
    assert checksum(in_order) != checksum([piece_hash(b"b", 0), piece_hash(b"a", 1)])
    assert checksum(in_order) == checksum([*in_order, piece_hash(bytes(1000), 2)])
