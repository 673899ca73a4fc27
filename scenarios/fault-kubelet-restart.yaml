description: Kubelets restart, and the agents register again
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
  - {kind: kubeletRestart, at: 10, nodes: 3}
  # A Pod that is bound meanwhile fails, as the kubelet meets it before it has heard from the agent.
  - {kind: kubeletRestart, at: 100, for: 30, pool: infer}
expect:
  recovery: 5
  pods: {pending: 0, failed: 1}
