description: The same Pods under DevicePlugin, DRA and HAMi, with moves between them and faults
seed: 1
fleet:
  - {model: H100-80GB, nodes: 8, gpusPerNode: 4}
# A node runs one backend, so each pool has nodes of its own.
pools:
  - {name: plugin, gpus: 8, wholeNodes: true, resource: {unit: Card, slicesPerUnit: 2}}
  - {name: dra, gpus: 8, wholeNodes: true, backend: DRA, resource: {unit: Card, slicesPerUnit: 2}}
  - {name: hami, gpus: 8, wholeNodes: true, backend: HAMi, resource: {unit: Card, slicesPerUnit: 2}}
  - {name: dra-mig, gpus: 4, wholeNodes: true, backend: DRA, resource: {unit: MIG, migProfile: 2g.20gb}}
  - name: batch
    namespace: research
    gpus: 4
    wholeNodes: true
    scheduling: {schedulerName: volcano, strategy: BinPack}
workloads:
  - {pool: "*", pods: 60, start: 10, interval: 30, duration: 50}
  - {pool: "*", pods: 6, units: 2, start: 20, interval: 5m, duration: 2m}
faults:
  # Each node changes its backend once its Pods have ended, and changes back.
  - {kind: reassign, at: 2m, for: 4m, pool: plugin, to: dra}
  - {kind: reassign, at: 9m, for: 4m, pool: dra, to: hami}
  # Its neighbours stay under HAMi, so this GPU is held back with BackendConflict.
  - {kind: reassign, at: 16m, for: 2m, pool: hami, to: plugin, gpus: 1}
  - {kind: xid, at: 20m, for: 1m, pool: plugin}
  - {kind: xid, at: 20m, for: 1m, pool: dra}
  - {kind: xid, at: 20m, for: 1m, pool: hami}
  - {kind: agentCrash, at: 23m, for: 45, nodes: 8}
  - {kind: kubeletRestart, at: 26m, nodes: 8}
  - {kind: nodeReboot, at: 28m, for: 1m, pool: dra-mig}
expect:
  converge: 1m
  recovery: 5m
