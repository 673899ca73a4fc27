# No image is published. Build the Dockerfile, push it, and name it here.
image:
  repository: gpuplane
  # Empty: the chart's appVersion.
  tag: ""
  # sha256:..., which wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets in the release's namespace.
  pullSecrets: []

# What the controllers do. These are the keys of a scenario's `settings`.
settings:
  deviceApproval:
    # Which GPUs a pool may take automatically: Manual (none), Automatic (all) or Selector.
    mode: Manual
    # With Selector: a label selector on the GPUs, or their nodes.
    selector: {}
    # Namespaces whose GPUPools may take GPUs automatically. ClusterGPUPools always may.
    namespaces: []
  # The taint of every node that hosts a pool. NVIDIA's own DaemonSets tolerate the default.
  taintKey: nvidia.com/gpu
  concurrency: 8
  qps: 200
  burst: 400
  leaseSeconds: 15

log:
  level: info
  format: json

controller:
  replicas: 2
  resources:
    # Enough for 100,000 GPUs. A standby must have the same room, as it may lead next.
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 1Gi}
  metricsPort: 8080
  priorityClassName: system-cluster-critical
  nodeSelector: {}
  # Besides the one for settings.taintKey.
  tolerations: []
  affinity: {}
  podLabels: {}
  podAnnotations: {}
  extraEnv: []

webhook:
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 96Mi}
    limits: {memory: 256Mi}
  # The API server calls servicePort, which leads to the Pods' port.
  servicePort: 443
  port: 9443
  metricsPort: 8080
  # How long a stopping replica serves on, while the Service forgets it.
  drainSeconds: 5
  certManager:
    # Off: the webhook issues and renews its own certificate.
    enabled: false
    # An issuer that fills in ca.crt, as {name, kind}. Empty: the chart adds a CA of its own.
    issuerRef: {}
  priorityClassName: system-cluster-critical
  nodeSelector: {}
  # Besides the one for settings.taintKey.
  tolerations: []
  affinity: {}
  podLabels: {}
  podAnnotations: {}
  extraEnv: []

# It runs on nodes labelled gpu.deckhouse.io/present=true.
agent:
  # nvml, or fake:MODEL:COUNT to try gpuplane on nodes without GPUs.
  hardware: nvml
  # The node's parent of device-plugins/ and pod-resources/.
  kubeletDir: /var/lib/kubelet
  # For a kubelet whose --root-dir has moved pod-resources/. plugins_registry/ is taken to be beside it.
  podResourcesDir: ""
  # Where on the node the driver's libraries are looked for, in order.
  driverRoots: [/run/nvidia/driver, /]
  # How GPUs reach a container: env (NVIDIA's runtime reads NVIDIA_VISIBLE_DEVICES) or cdi.
  injection: env
  # The node's folder for CDI specs. The container runtime must read it, and a reboot should empty it.
  cdiDir: /var/run/cdi
  hami:
    # HAMi-core's libvgpu.so, as a path on the node. Empty: the GPUs of HAMi pools are not offered.
    library: ""
    # The node's folder for the files of each container.
    dir: /var/lib/gpuplane/hami
  # XIDs that are an application's fault, and leave the GPU healthy. May be empty.
  applicationXids: [13, 31, 43, 45, 68, 94]
  # Empty: the agent loads the driver's library itself, and so starts on a node that has none.
  # With NVIDIA's runtime class, that runtime supplies the library, and the agent cannot start without it.
  # The Pod then holds one driver version's files until it is replaced: see docs/chart.md.
  runtimeClassName: ""
  resources:
    requests: {cpu: 10m, memory: 96Mi}
    limits: {memory: 256Mi}
  metricsPort: 8080
  maxUnavailable: 10%
  priorityClassName: system-node-critical
  nodeSelector: {}
  tolerations:
    - operator: Exists
  podLabels: {}
  podAnnotations: {}
  extraEnv: []

dra:
  # The user names of the schedulers, which alone may claim the units of a DRA pool.
  schedulerUsers: [system:kube-scheduler]

rbac:
  # Whoever has Kubernetes' view, edit or admin role gets gpuplane-viewer, in the same scope.
  aggregateToView: true

# Has Node Feature Discovery label each node that has an NVIDIA GPU. It needs that project's CRDs.
nodeFeatureRule:
  enabled: false

monitoring:
  # These two need the Prometheus Operator's CRDs. `labels` are those that your Prometheus selects.
  podMonitor:
    enabled: false
    interval: 30s
    labels: {}
  alerts:
    enabled: false
    labels: {}
  # A ConfigMap, with the label that Grafana's sidecar looks for.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}

# Thin volumes with snapshots on a LUN that the nodes share. docs/storage.md prepares the nodes.
csi:
  enabled: false
  # The shared LVM volume group.
  volumeGroup: ""
  # Instead, for a trial on a cluster of one node: how much a sparse file in stateDir is to hold, as in 20Gi.
  trialFileSize: ""
  # LVM looks for the group only here. Empty: on each node's own disks.
  devices: []
  # Without sanlock's watchdog, a node that loses its lease can corrupt volumes.
  requireWatchdog: true
  # A thin volume's first room, and each step.
  growth: 1Gi
  # auto is thin where a writer that outruns its room can be paused, and full elsewhere. Or thin, or full.
  allocation: auto
  # On the node's own address. One is open for each volume that is attached to two nodes.
  peerPorts: 10900-10999
  # The node's folder for locks and sockets. Do not change it while any volume is attached.
  stateDir: /var/lib/gpuplane/storage
  # The kubelet's --root-dir.
  kubeletDir: /var/lib/kubelet
  # The nodes that see the LUN. The controller runs on one of them.
  nodeSelector: {}
  sidecars:
    # Where Kubernetes' CSI sidecars are, as HOST/PATH. It has no default.
    registry: ""
    provisioner: csi-provisioner:v6.3.0
    attacher: csi-attacher:v4.12.0
    resizer: csi-resizer:v2.2.1
    snapshotter: csi-snapshotter:v8.6.0
    registrar: csi-node-driver-registrar:v2.17.0
    livenessProbe: livenessprobe:v2.19.0
    resources:
      requests: {cpu: 5m, memory: 32Mi}
  storageClass:
    enabled: true
    name: gpuplane-lun
    default: false
    fsType: ext4
    # auto, vduse, nbd, fuse or vhost-user.
    export: auto
    reclaimPolicy: Delete
  # These need Kubernetes' snapshot CRDs and its snapshot controller, which the chart does not install.
  snapshots:
    enabled: true
    className: gpuplane-lun
    deletionPolicy: Delete
  controller:
    resources:
      requests: {cpu: 50m, memory: 128Mi}
    metricsPort: 8080
    livenessPort: 9808
    priorityClassName: system-cluster-critical
    nodeSelector: {}
    # Besides the one for settings.taintKey.
    tolerations: []
    podLabels: {}
    podAnnotations: {}
    extraEnv: []
  # It is on the node's network, so both ports must be free there.
  node:
    # The storage daemons run outside the Pod, and count against none of this.
    resources:
      requests: {cpu: 20m, memory: 128Mi}
    metricsPort: 10898
    livenessPort: 10899
    maxUnavailable: 1
    priorityClassName: system-node-critical
    nodeSelector: {}
    tolerations:
      - operator: Exists
    podLabels: {}
    podAnnotations: {}
    extraEnv: []
