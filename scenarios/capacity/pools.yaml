apiVersion: v1
kind: Namespace
metadata:
  name: research
  labels: {gpu.deckhouse.io/enabled: "true"}
---
apiVersion: gpu.deckhouse.io/v1alpha1
kind: GPUPool
metadata: {name: train, namespace: research}
spec:
  resource: {unit: Card}
  scheduling: {strategy: BinPack}
---
apiVersion: gpu.deckhouse.io/v1alpha1
kind: ClusterGPUPool
metadata: {name: notebooks}
spec:
  resource: {unit: MIG, migProfile: 1g.12gb}
