{{- $this := list . "agent" -}}
{{ include "gpuplane.account" $this }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gpuplane.clusterMetadata" $this | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  - apiGroups: [gpu.deckhouse.io]
    resources: [gpudevices, gpupools, clustergpupools, gpunodestates]
    verbs: [list, watch]
  # The policy gpuplane-agent-own-node narrows these two to the agent's own node.
  - {apiGroups: [gpu.deckhouse.io], resources: [gpunodestates], verbs: [create]}
  - {apiGroups: [gpu.deckhouse.io], resources: [gpunodestates/status], verbs: [patch]}
  # The policy gpuplane-agent-own-slices narrows the writes to our driver on the agent's own node.
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list]}
