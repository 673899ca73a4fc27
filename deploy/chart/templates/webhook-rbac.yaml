{{- $this := list . "webhook" }}
{{- $keepsCertificate := not .Values.webhook.certManager.enabled -}}
{{ include "gpuplane.account" $this }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gpuplane.clusterMetadata" $this | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
  - {apiGroups: [gpu.deckhouse.io], resources: [gpupools, clustergpupools], verbs: [get, list, watch]}
  {{- if $keepsCertificate }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [gpuplane]
    verbs: [get, list, watch, patch]
  {{- end }}
{{- if $keepsCertificate }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpuplane.metadata" $this | nindent 2 }}
rules:
  # RBAC cannot limit `create` to a name.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  # It deletes nothing, but some clusters let only those who may delete an object change its owners.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ include "gpuplane.certificateSecret" . }}]
    verbs: [get, list, watch, patch, delete]
---
{{ include "gpuplane.roleBinding" $this }}
{{- end }}
