description: Pools are deleted and created again under running Pods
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
  - {kind: poolChurn, until: 4m, count: 3}
  # Pods that are submitted while the pool is gone are denied.
  - {kind: poolChurn, at: 100, for: 30, pool: train}
expect:
  recovery: 5
  pods: {pending: 0, denied: 1}
