description: The API server is slow for two minutes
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
  - {kind: apiLatency, at: 20, for: 2m, latency: 2}
expect:
  recovery: 10
  # A Pod's start takes a few requests in a row.
  queueWait: {max: 15}
  pods: {pending: 0, failed: 0}
