{{- $this := list . "controller" -}}
{{ include "gpuplane.account" $this }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gpuplane.clusterMetadata" $this | nindent 2 }}
rules:
  # It patches a Node's taints, and the annotation that lists them.
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  # An Event about a GPUDevice belongs in the namespace `default`, where the chart puts no Role.
  - {apiGroups: [""], resources: [events], verbs: [create, get, patch]}
  - {apiGroups: [gpu.deckhouse.io], resources: [gpudevices], verbs: [list, watch, create, patch]}
  - {apiGroups: [gpu.deckhouse.io], resources: [gpudevices/status], verbs: [update]}
  - {apiGroups: [gpu.deckhouse.io], resources: [gpupools, clustergpupools, gpunodestates], verbs: [list, watch]}
  - apiGroups: [gpu.deckhouse.io]
    resources: [gpupools/status, clustergpupools/status, gpunodestates/status]
    verbs: [patch]
  # The rest is for DRA pools.
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [list, watch, create, patch, delete]}
  # It annotates the claim of a Pod that has ended, so that Kubernetes takes its units back.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [list, watch, patch]}
  # A kubelet keeps the resource of a device plugin that has gone, which would block its node.
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpuplane.metadata" $this | nindent 2 }}
rules:
  # RBAC cannot limit `create` to a name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpuplane-controller], verbs: [get, patch]}
---
{{ include "gpuplane.roleBinding" $this }}
