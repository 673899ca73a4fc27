description: A node disappears and is replaced; another is gone for good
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
  # A new machine takes its name, and the administrator annotates its GPUs again.
  - {kind: nodeLoss, at: 20, for: 2m, node: node-00000}
  - {kind: nodeLoss, at: 4m, node: node-00001}
expect:
  recovery: 10
  # Half of the pool is room enough.
  pools: {train: {queueWait: {p95: 1m}}}
  pods: {pending: 0}
