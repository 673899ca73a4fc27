"""`gpuplane csi demo`: the driver on a file, called as Kubernetes would call it."""
