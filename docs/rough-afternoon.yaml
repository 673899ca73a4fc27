# The run in report.png.
description: Four hours of training, inference and notebooks on 256 GPUs, while hardware and control plane fail
fleet:
  - {model: H100-80GB, nodes: 24}
  - {model: A100-80GB, nodes: 4}
  - {model: L4, nodes: 8, gpusPerNode: 4}
pools:
  - {name: training, namespace: research, model: H100-80GB, gpus: 128, scheduling: {strategy: BinPack}}
  - {name: fine-tuning, namespace: product, model: H100-80GB, gpus: 64, scheduling: {strategy: BinPack}}
  - {name: inference, model: A100-80GB, gpus: 32, resource: {unit: MIG, migProfile: 3g.40gb}}
  - {name: notebooks, model: L4, gpus: 32, resource: {unit: Card, slicesPerUnit: 2}}
workloads:
  - pool: training
    pods: 110
    units: 8
    interval: {distribution: exponential, mean: 100}
    duration: {distribution: lognormal, median: 25m, sigma: 0.5, max: 1h}
  - pool: fine-tuning
    pods: 300
    units: 2
    interval: {distribution: exponential, mean: 36}
    duration: {distribution: lognormal, median: 16m, sigma: 0.6, max: 1h}
  - {pool: inference, pods: 30}
  - {pool: inference, pods: 150, start: 1h, interval: 15, duration: 10m}
  - pool: notebooks
    pods: 240
    interval: {distribution: exponential, mean: 45}
    duration: {distribution: uniform, min: 10m, max: 1h}
faults:
  - {kind: xid, until: 3h, count: 8, for: 20m}
  - {kind: nodeReboot, until: 3h, count: 2, for: 5m}
  - {kind: leaderCrash, at: 50m}
  - {kind: apiErrors, at: 80m, for: 5m, share: 0.9}
  - {kind: webhookOutage, at: 2h, for: 10m}
  - {kind: watchDrop, at: 150m, for: 1m, compact: true}
expect:
  converge: 2m
  recovery: 5m
  queueWait: {p95: 30m}
