"""Ways to hand GPUs to the kubelet, one for each pool backend."""
