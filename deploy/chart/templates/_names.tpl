{{/* Names are fixed: a cluster holds one gpuplane, whatever its release is called. */}}

{{- define "gpuplane.labels" -}}
app.kubernetes.io/name: gpuplane
app.kubernetes.io/instance: {{ quote .Release.Name }}
app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes a component's name. */}}
{{- define "gpuplane.selector" -}}
app.kubernetes.io/name: gpuplane
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* These two take (list $ component). */}}
{{- define "gpuplane.clusterMetadata" -}}
name: gpuplane-{{ last . }}
labels:
  {{- include "gpuplane.labels" (first .) | nindent 2 }}
  app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "gpuplane.metadata" -}}
{{ include "gpuplane.clusterMetadata" . }}
namespace: {{ quote (first .).Release.Namespace }}
{{- end }}

{{/* One Secret for each keeper, so that a change of keeper sets off no fight over it. */}}
{{- define "gpuplane.certificateSecret" -}}
{{ .Values.webhook.certManager.enabled | ternary "gpuplane-webhook-cert-manager" "gpuplane-webhook-tls" }}
{{- end }}
