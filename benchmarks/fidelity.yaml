description: Every kind of pool and of outcome, small enough to play in real time
fleet:
  - {model: H100-80GB, nodes: 8, gpusPerNode: 8}
  - {model: A100-80GB, nodes: 2, gpusPerNode: 4}
  - {model: L4, nodes: 2, gpusPerNode: 4}
pools:
  - {name: train, namespace: research, model: H100-80GB, gpus: 64}
  - {name: infer, model: A100-80GB, gpus: 8, resource: {unit: MIG, migProfile: 1g.10gb}}
  - {name: notebooks, model: L4, gpus: 4, resource: {unit: Card, slicesPerUnit: 4}}
  # Two of its four GPUs are held back.
  - {name: canary, namespace: platform, model: L4, gpus: 4, resource: {unit: Card, maxDevicesPerNode: 2}}
workloads:
  # Four of these queue.
  - {pool: train, pods: 12, units: 8, duration: 10}
  - {pool: infer, pods: 40}
  - {pool: notebooks, pods: 16}
  # One waits for ever, and the last is larger than its pool.
  - {pool: canary, pods: 3}
  - {pool: canary, units: 3}
