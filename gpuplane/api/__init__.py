"""Types, names and pure rules. Nothing here does I/O against a cluster."""
