description: Most of a busy pool's GPUs move to a MIG pool, and back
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
  # A GPU leaves at once, and joins its new pool only after its Pods have ended.
  - {kind: reassign, at: 40, for: 2m, pool: train, to: infer, gpus: 6}
expect:
  recovery: 5
  pools: {infer: {queueWait: {max: 1}}}
  pods: {pending: 0, failed: 0}
