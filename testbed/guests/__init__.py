"""QEMU guests under software emulation, for what needs a kernel of its own or more than one node."""
