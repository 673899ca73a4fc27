description: Requests fail, writes land without an answer, and then nothing gets through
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
  - {kind: apiErrors, at: 10, for: 1m, share: 0.3}
  - {kind: apiErrors, at: 80, for: 1m, share: 0.5, lostAnswers: true}
  # Longer than the Lease, so the leader steps down.
  - {kind: apiErrors, at: 170, for: 30, share: 1}
expect:
  recovery: 45
  queueWait: {max: 1m}
  pods: {pending: 0, failed: 0}
