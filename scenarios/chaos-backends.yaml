description: The faults of chaos on DevicePlugin, DRA and HAMi, with GPUs moving between them; for `--seeds`
seed: 1
fleet:
  - {model: H100-80GB, nodes: 5, gpusPerNode: 2}
pools:
  - {name: cards, namespace: team-a, gpus: 2}
  - {name: dra-mig, gpus: 3, backend: DRA, resource: {unit: MIG, migProfile: 3g.40gb}}
  - {name: dra, namespace: team-b, gpus: 3, backend: DRA, resource: {unit: Card, slicesPerUnit: 2}}
  - {name: hami, gpus: 2, backend: HAMi, resource: {unit: Card, slicesPerUnit: 3}, scheduling: {schedulerName: batch}}
workloads:
  - {pool: "*", pods: 12, interval: 15, duration: 40}
  - {pool: "*", pods: 1}
# All fall within three minutes, so that most of them overlap with others.
faults:
  - {kind: xid, until: 3m, for: 30}
  - {kind: xid, until: 3m, for: 30, code: 95, instance: true}
  - {kind: xid, until: 3m, code: 31}
  - {kind: xid, until: 3m, perHour: 5, code: 119}
  - {kind: gpuLost, until: 2m, perHour: 15, for: 20}
  - {kind: nodeLoss, until: 3m, perHour: 12, for: 20}
  - {kind: nodeReboot, until: 3m, perHour: 12, for: 55}
  - {kind: agentCrash, until: 3m, count: 2, for: 5}
  - {kind: kubeletRestart, until: 3m}
  - {kind: kubeletRestart, until: 3m, for: 15}
  - {kind: leaderCrash, until: 3m}
  - {kind: leaderPartition, until: 3m, for: 30, lateWrites: true}
  - {kind: leaderPartition, until: 3m, perHour: 6, for: 12}
  - {kind: apiLatency, until: 3m, for: 40, latency: 3}
  - {kind: apiErrors, until: 3m, for: 20, share: 0.5}
  - {kind: apiErrors, until: 3m, for: 40, share: 0.3, lostAnswers: true}
  - {kind: apiThrottling, until: 3m, for: 20, retryAfter: 2}
  - {kind: watchDrop, until: 3m}
  - {kind: watchDrop, until: 3m, for: 20, compact: true}
  - {kind: webhookOutage, until: 3m, for: 20}
  - {kind: reassign, until: 3m, count: 2, for: 45, gpus: 3}
  - {kind: poolChurn, until: 3m}
  - {kind: poolChurn, until: 3m, for: 15}
expect:
  converge: 1m
  recovery: 10m
