description: 8,000 GPUs, whose Pods keep the fleet in the cluster for ten minutes
fleet:
  - {model: H100-80GB, nodes: 1000, gpusPerNode: 8}
pools:
  - {count: 70, gpus: 100}
  - {count: 10, gpus: 100, resource: {unit: MIG, migProfile: 2g.20gb}}
workloads:
  - {pool: "*", pods: 20, duration: 10m}
