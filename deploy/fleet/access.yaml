# The shards act as kubelets, agents, an administrator and tenants at once. RBAC cannot keep that to
# fake nodes, so delete all this when the run is over.
apiVersion: v1
kind: Namespace
metadata:
  name: gpuplane-fleet
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: gpuplane-fleet}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuplane-fleet}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, create, delete]}
  - {apiGroups: [""], resources: [nodes/status, pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, create, patch, delete]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, patch, delete]}
  - apiGroups: [gpu.deckhouse.io]
    resources: [gpupools, clustergpupools]
    verbs: [get, list, watch, create, patch, delete]
  - {apiGroups: [gpu.deckhouse.io], resources: [gpudevices], verbs: [list, watch, patch, delete]}
  - {apiGroups: [gpu.deckhouse.io], resources: [gpunodestates], verbs: [list, watch, create, delete]}
  - {apiGroups: [gpu.deckhouse.io], resources: [gpunodestates/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuplane-fleet}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuplane-fleet}
subjects:
  - {kind: ServiceAccount, name: gpuplane-fleet}
