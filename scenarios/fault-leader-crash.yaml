description: The leader crashes, and the standby takes over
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
  - {kind: leaderCrash, until: 4m, count: 2}
expect:
  # The Lease's 15 seconds, and a little more.
  recovery: 20
  # Pods need no controller.
  queueWait: {max: 1}
  pods: {failed: 0}
