"""Scenario files: their format, and the plan that a run follows."""
