"""qemu-storage-daemon: its process, and the QCOW2 layers that it has open."""
