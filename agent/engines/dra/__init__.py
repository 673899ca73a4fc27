"""The DRA backend: ResourceSlices for the scheduler, and a kubelet plugin that prepares claims."""
