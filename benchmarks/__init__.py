"""Measurements of speed, memory and writes. Not part of the package."""
