"""Saves a GPU job with CRIU, and restores its device and host memory in parallel."""
