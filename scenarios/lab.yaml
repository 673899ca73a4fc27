description: A small fleet with GPUs to spare, for trying kubectl under `sim up`
seed: 1
fleet:
  - {model: H100-80GB, nodes: 4, gpusPerNode: 8}
  - {model: A100-80GB, nodes: 2, gpusPerNode: 4}
  - {model: L4, nodes: 2, gpusPerNode: 4}
pools:
  - {name: train, namespace: team-a, model: H100-80GB, gpus: 16}
  - {name: infer, model: A100-80GB, gpus: 4, resource: {unit: MIG, migProfile: 1g.10gb}}
  - {name: notebooks, model: L4, gpus: 4, resource: {unit: Card, slicesPerUnit: 4}}
workloads:
  - {pool: train, pods: 3, units: 4}
  - {pool: infer, pods: 6}
