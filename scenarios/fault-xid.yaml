description: XIDs on a card, on a MIG instance and from a program, with their repairs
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
  # A double-bit ECC error. A minute later the administrator rechecks the card.
  - {kind: xid, at: 20, for: 1m, node: node-00000, gpu: 0}
  # Only this instance goes out of service. The repair reboots its node.
  - {kind: xid, at: 2m, for: 30, code: 95, instance: true, repair: reboot}
  # A program's page fault ends that program, and the card stays.
  - {kind: xid, at: 3m, code: 31, pool: train}
expect:
  recovery: 5
  pods: {pending: 0, denied: 0}
