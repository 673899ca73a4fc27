"""Stand-ins for NVML, the kubelet, the scheduler and the API server."""
