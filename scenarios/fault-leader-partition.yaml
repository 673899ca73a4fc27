description: The leader is cut off, and its writes arrive after it was deposed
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
  - {kind: leaderPartition, at: 28, for: 1m, lateWrites: true}
  # Something for both leaders to decide.
  - {kind: reassign, at: 31, for: 30, pool: train, to: infer, gpus: 2}
  # Too short to cost it the Lease.
  - {kind: leaderPartition, at: 3m, for: 5}
expect:
  recovery: 15
  pods: {pending: 0, failed: 0}
