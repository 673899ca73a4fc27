"""The `gpuplane` executable."""
