"""A fake NVIDIA driver, at the level of pynvml's functions."""
