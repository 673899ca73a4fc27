apiVersion: v2
name: gpuplane
description: Named pools of NVIDIA GPUs, as whole cards, time slices or MIG instances
type: application
version: 0.1.0
appVersion: 0.1.0
# Field selectors on custom resources are on by default from 1.31. The suffix admits vendors' builds.
kubeVersion: ">=1.31.0-0"
