"""How the volume that a daemon serves reaches the kernel, or a virtual machine."""
