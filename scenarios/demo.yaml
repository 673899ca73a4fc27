description: A mixed fleet with whole cards, time slices and MIG, and some requests that the rules refuse
seed: 1
fleet:
  - {model: H100-80GB, nodes: 256, gpusPerNode: 8}
  - {model: A100-80GB, nodes: 64, gpusPerNode: 8}
  - {model: L4, nodes: 64, gpusPerNode: 4}
pools:
  - {name: training, namespace: research, model: H100-80GB, gpus: 512, scheduling: {strategy: BinPack}}
  - name: inference
    model: A100-80GB
    gpus: 256
    resource: {unit: MIG, migProfile: 1g.10gb}
    scheduling: {strategy: Spread}
  - {name: fine-tuning, model: A100-80GB, gpus: 256, resource: {unit: MIG, migProfile: 3g.40gb, slicesPerUnit: 2}}
  - {name: notebooks, model: L4, gpus: 248, resource: {unit: Card, slicesPerUnit: 4}}
  # Given eight GPUs on two nodes, it may take only two from each.
  - {name: canary, namespace: platform, model: L4, gpus: 8, resource: {unit: Card, maxDevicesPerNode: 2}}
  - {name: team, count: 48, model: H100-80GB, gpus: 32}
workloads:
  # More than fit at once, so that some queue.
  - {pool: training, pods: 96, units: 8, duration: 20m}
  - {pool: inference, pods: 1200}
  - {pool: fine-tuning, pods: 300, units: 2, interval: 2, duration: 15m}
  - {pool: notebooks, pods: 600}
  - {pool: "team-*", pods: 12, units: 2}
  # One of these waits for ever, and the last is larger than its pool.
  - {pool: canary, pods: 5}
  - {pool: canary, units: 6}
