{{- if include "gpuplane.csi.enabled" . }}
{{- $csi := .Values.csi -}}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: lun.gpu.deckhouse.io
  labels:
    {{- include "gpuplane.labels" . | nindent 4 }}
spec:
  # Attaching is how the catalog learns which nodes may open a volume.
  attachRequired: true
  podInfoOnMount: false
  fsGroupPolicy: File
  volumeLifecycleModes: [Persistent]
{{- if $csi.storageClass.enabled }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ quote $csi.storageClass.name }}
  labels:
    {{- include "gpuplane.labels" . | nindent 4 }}
  annotations:
    storageclass.kubernetes.io/is-default-class: {{ quote $csi.storageClass.default }}
provisioner: lun.gpu.deckhouse.io
parameters:
  csi.storage.k8s.io/fstype: {{ $csi.storageClass.fsType }}
  export: {{ $csi.storageClass.export }}
reclaimPolicy: {{ $csi.storageClass.reclaimPolicy }}
allowVolumeExpansion: true
# Every node of the driver reaches every volume.
volumeBindingMode: Immediate
{{- end }}
{{- if $csi.snapshots.enabled }}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: {{ quote $csi.snapshots.className }}
  labels:
    {{- include "gpuplane.labels" . | nindent 4 }}
driver: lun.gpu.deckhouse.io
deletionPolicy: {{ $csi.snapshots.deletionPolicy }}
{{- end }}
{{- end }}
