"""`make bench-cluster`: the deployed processes on a real API server. Linux only."""
