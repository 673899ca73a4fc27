"""Takes gpuplane's hold off a cluster's GPUs and nodes, before the chart is removed."""
