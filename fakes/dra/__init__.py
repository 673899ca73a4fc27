"""Kubernetes' side of DRA for extended resources, as of 1.34: in the scheduler and controller manager."""
