description: A tenth of scale-100k, in the same proportions
seed: 1
fleet:
  - {model: H100-80GB, nodes: 1000, gpusPerNode: 8}
  - {model: L40S, nodes: 125, gpusPerNode: 8}
  - {model: A100-80GB, nodes: 125, gpusPerNode: 8}
pools:
  - {count: 80, gpus: 100}
  - {count: 10, gpus: 100, resource: {unit: Card, slicesPerUnit: 4}}
  - {count: 10, gpus: 100, resource: {unit: MIG, migProfile: 2g.20gb}}
workloads:
  - {pool: "*", pods: 15}
  - {pool: "*", pods: 5, units: 4}
