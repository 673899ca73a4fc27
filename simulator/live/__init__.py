"""Fake GPU nodes on a real control plane, in real time."""
