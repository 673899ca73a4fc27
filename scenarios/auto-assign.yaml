description: Pools that take their GPUs by label, with no annotation by hand
seed: 1
settings:
  deviceApproval: {mode: Automatic, namespaces: [research]}
fleet:
  - {model: H200, nodes: 8, gpusPerNode: 8, labels: {workload: training}}
  - {model: A30, nodes: 4, gpusPerNode: 4}
  - {model: T4, nodes: 2, gpusPerNode: 4}  # No pool asks for these.
pools:
  - name: training
    namespace: research
    deviceAssignment: {autoApproveSelector: {matchLabels: {workload: training}}}
  - name: inference
    resource: {unit: MIG, migProfile: 1g.6gb}
    deviceAssignment: {autoApproveSelector: {matchLabels: {gpu.deckhouse.io/product: NVIDIA-A30}}}
workloads:
  - {pool: training, pods: 12, units: 8, duration: 10m}
  - {pool: inference, pods: 50}
