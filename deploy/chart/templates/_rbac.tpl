{{/* Both take (list $ component), and bind the role of that name to the service account of that name. */}}

{{- define "gpuplane.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpuplane.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "gpuplane.clusterMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuplane-{{ last . }}}
subjects:
  - {kind: ServiceAccount, name: gpuplane-{{ last . }}, namespace: {{ quote (first .).Release.Namespace }}}
{{- end }}

{{- define "gpuplane.roleBinding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gpuplane.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuplane-{{ last . }}}
subjects:
  - {kind: ServiceAccount, name: gpuplane-{{ last . }}, namespace: {{ quote (first .).Release.Namespace }}}
{{- end }}
