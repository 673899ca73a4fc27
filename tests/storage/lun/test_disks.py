from pathlib import Path

from agent.storage.lun.disks import trusted_disks


def test_lvm_is_shown_no_device_whose_bytes_are_a_tenants(tmp_path):
    listing = tmp_path / "class/block"
    listing.mkdir(parents=True)

    def add(path, *, size=8, partition=False, uuid=None, on=()):
        folder = tmp_path / "devices" / path
        (folder / "slaves").mkdir(parents=True)
        (folder / "size").write_text(f"{size}\n")
        (listing / folder.name).symlink_to(folder)
        if partition:
            (folder / "partition").touch()
        if uuid:
            (folder / "dm").mkdir()
            (folder / "dm/uuid").write_text(uuid)
        for name in on:
            (folder / "slaves" / name).symlink_to(listing / name)

    add("pci/sda")
    add("pci/sda/sda1", partition=True)
    add("virtual/dm-0", uuid="mpath-3600", on=["sda"])
    add("pci/sr0", size=0)
    add("virtual/dm-1", uuid="LVM-abc", on=["dm-0"])
    add("virtual/vduse/volume/virtio3/vdb")
    add("virtual/vduse/volume/virtio3/vdb/vdb1", partition=True)
    add("virtual/nbd0")
    add("virtual/loop0")
    add("virtual/dm-2", uuid="mpath-export", on=["vdb"])
    add("virtual/dm-3", uuid="mpath-paused")
    add("virtual/md0", on=["sda1", "dm-2"])
    assert trusted_disks(tmp_path) == [Path("/dev/dm-0"), Path("/dev/sda"), Path("/dev/sda1")]
