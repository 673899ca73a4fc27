"""Public job traces, turned into scenarios."""
