"""A real kubelet and containerd for tests. They need root, and leave the machine as it was."""
