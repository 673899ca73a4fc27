"""What tests and benchmarks need of real components, beyond a control plane. Not in the package."""
