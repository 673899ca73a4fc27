"""Faults: what a scenario does to a running cluster, and how long the cluster takes to get over it."""
