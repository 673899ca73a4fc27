description: Will these pools serve half a day of jobs? Own manifests, random arrivals and limits on the wait
seed: 1
settings: {leaseSeconds: 3600}
models:
  - {name: H20, product: NVIDIA H20, memoryGiB: 96, migLike: H100-80GB}
fleet:
  - {model: H100-80GB, nodes: 6, gpusPerNode: 8}
  - {model: H20, nodes: 1, gpusPerNode: 4}
manifests: [capacity/pools.yaml]
pools:
  - {name: train, model: H100-80GB, gpus: 48}
  - {name: notebooks, model: H20, gpus: 4}
workloads:
  - template: capacity/fine-tune.yaml
    pods: 100
    interval: {distribution: exponential, mean: 7m}
    duration: {distribution: lognormal, median: 40m, sigma: 0.8, max: 6h}
  - pool: notebooks
    pods: 120
    interval: {distribution: exponential, mean: 6m}
    duration: {distribution: uniform, min: 20m, max: 3h}
expect:
  queueWait: {p95: 10m}
  pods: {pending: 0, denied: 0}
