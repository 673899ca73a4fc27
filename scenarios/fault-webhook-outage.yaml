description: Every webhook replica is down, so new GPU Pods have to wait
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
  - {kind: webhookOutage, at: 50, for: 1m}
expect:
  # Tenants retry, with pauses of up to a minute.
  recovery: 1m
  queueWait: {max: 2m}
  pods: {pending: 0, failed: 0, denied: 0}
