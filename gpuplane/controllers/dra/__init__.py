"""What DRA pools need of the control plane. None of it runs in a cluster that has no such pool."""
