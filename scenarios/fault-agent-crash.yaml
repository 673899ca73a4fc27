description: Agents crash at random, and running Pods do not notice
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
  # While an agent is away its node takes no new Pods.
  - {kind: agentCrash, until: 4m, count: 5, for: 10}
  - {kind: agentCrash, at: 255, nodes: 3}
expect:
  recovery: 15
  queueWait: {max: 30}
  pods: {pending: 0, denied: 0}
