"""The real storage programs, and LUNs made of files, for tests and benchmarks."""
