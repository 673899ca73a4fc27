description: Watches are dropped, and resume or have to list again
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
  - {kind: watchDrop, until: 2m, count: 3}
  # No watch is taken for 20 seconds, and the history of that time is gone.
  - {kind: watchDrop, at: 170, for: 20, compact: true}
expect:
  # Back-off, once to find the history gone and once more to list.
  recovery: 70
  pods: {pending: 0, failed: 0}
