description: The API server answers 429 while GPUs are moved
seed: 1
fleet:
  - {model: H100-80GB, nodes: 3, gpusPerNode: 4}
pools:
  - {name: train, namespace: team-a, gpus: 8}
  - {name: infer, gpus: 4, resource: {unit: MIG, migProfile: 3g.40gb}}
workloads:
  - {pool: "*", pods: 2}
  - {pool: "*", pods: 10, interval: 30, duration: 1m}
faults:
  - {kind: apiThrottling, at: 20, for: 2m, share: 0.7, retryAfter: 2}
  - {kind: reassign, at: 30, pool: train, to: infer, gpus: 2}
expect:
  recovery: 2m
  # Clients wait as they are told, so there is no storm of retries.
  writes: 800
  pods: {pending: 0}
