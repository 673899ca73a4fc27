description: GPUs fall off the bus; one comes back with a reboot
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
  # After a minute its node is rebooted.
  - {kind: gpuLost, at: 20, for: 1m, node: node-00000}
  # With no `for` it stays lost. The pool keeps its total, and shows Degraded.
  - {kind: gpuLost, at: 4m, pool: infer}
expect:
  recovery: 5
  pods: {pending: 0, denied: 0}
