description: The MIG node reboots, and its instances are made again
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
  - {kind: nodeReboot, at: 70, for: 2m, pool: infer}
expect:
  recovery: 5
  # The other pool must not notice.
  pools: {train: {queueWait: {max: 1}}}
  pods: {pending: 0}
