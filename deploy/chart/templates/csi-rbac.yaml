{{- if include "gpuplane.csi.enabled" . }}
{{- $this := list . "csi-controller" -}}
# All of this is for the sidecars. The driver itself never calls the API server.
{{ include "gpuplane.account" $this }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gpuplane.clusterMetadata" $this | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete]}
  # The provisioner puts a finalizer on a claim while it is being cloned.
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update]}
  - {apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes, volumeattributesclasses], verbs: [get, list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [get, list, watch, patch]}
  - {apiGroups: [storage.k8s.io], resources: [volumeattachments/status], verbs: [patch]}
  # The provisioner watches snapshots wherever the cluster has them, and guards one while it is being restored.
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [get, list, watch, update]}
  {{- if .Values.csi.snapshots.enabled }}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotclasses], verbs: [get, list, watch]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [get, list, watch, update, patch]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents/status], verbs: [update, patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpuplane.metadata" $this | nindent 2 }}
rules:
  # RBAC cannot limit `create` to a name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames:
      - lun-gpu-deckhouse-io
      - external-attacher-leader-lun-gpu-deckhouse-io
      - external-resizer-lun-gpu-deckhouse-io
      - external-snapshotter-leader-lun-gpu-deckhouse-io
    verbs: [get, update]
---
{{ include "gpuplane.roleBinding" $this }}
{{- end }}
