{{- /* The chart binds none of these. None can write a status, which is the controllers' and agents' word. */ -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuplane-viewer
  labels:
    {{- include "gpuplane.labels" . | nindent 4 }}
    {{- if .Values.rbac.aggregateToView }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    {{- end }}
rules:
  - apiGroups: [gpu.deckhouse.io]
    resources: [gpupools, clustergpupools, gpudevices, gpunodestates]
    verbs: [get, list, watch]
---
# For a RoleBinding. It is not part of `edit`, because a pool's name is taken cluster-wide, and a pool that
# is created again may slice its GPUs anew. Only an administrator gives a pool GPUs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gpuplane.clusterMetadata" (list . "tenant") | nindent 2 }}
rules:
  - {apiGroups: [gpu.deckhouse.io], resources: [gpupools], verbs: [get, list, watch, create, update, patch, delete]}
---
# For a ClusterRoleBinding: shows tenants the shared pools, and nothing of each other's.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gpuplane.clusterMetadata" (list . "cluster-pool-viewer") | nindent 2 }}
rules:
  - {apiGroups: [gpu.deckhouse.io], resources: [clustergpupools], verbs: [get, list, watch]}
---
# It cannot label Nodes or Namespaces: RBAC would grant every other label with ours.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gpuplane.clusterMetadata" (list . "admin") | nindent 2 }}
rules:
  - apiGroups: [gpu.deckhouse.io]
    resources: [gpupools, clustergpupools]
    verbs: [get, list, watch, create, update, patch, delete]
  - {apiGroups: [gpu.deckhouse.io], resources: [gpudevices], verbs: [get, list, watch, update, patch, delete]}
  # `gpuplane release-driver` annotates it.
  - {apiGroups: [gpu.deckhouse.io], resources: [gpunodestates], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [nodes, namespaces, events], verbs: [get, list, watch]}
  # For the commands: which Pods are in the way or wait, and whether the agents and the controller run.
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses, resourceslices], verbs: [get, list]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpuplane-controller], verbs: [get, list]}
