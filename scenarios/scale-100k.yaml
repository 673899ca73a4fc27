description: The full size, with 20,000 Pods on whole cards, time slices and MIG
seed: 1
fleet:
  - {model: H100-80GB, nodes: 10000, gpusPerNode: 8}
  - {model: L40S, nodes: 1250, gpusPerNode: 8}
  - {model: A100-80GB, nodes: 1250, gpusPerNode: 8}
pools:
  - {count: 800, gpus: 100}
  - {count: 100, gpus: 100, resource: {unit: Card, slicesPerUnit: 4}}
  - {count: 100, gpus: 100, resource: {unit: MIG, migProfile: 2g.20gb}}
workloads:
  - {pool: "*", pods: 15}
  - {pool: "*", pods: 5, units: 4}
