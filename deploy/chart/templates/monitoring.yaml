{{- $monitoring := .Values.monitoring }}
{{- $labels := include "gpuplane.labels" . | fromYaml }}
{{- if $monitoring.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: gpuplane
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- merge (dict) $labels $monitoring.podMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpuplane}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [controller, webhook, agent, csi-controller, csi-node]}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ $monitoring.podMonitor.interval }}
      # In an agent's metrics, `pod` is the Pod that holds a GPU.
      honorLabels: true
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          targetLabel: job
          replacement: gpuplane-$1
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
{{- if $monitoring.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: gpuplane
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- merge (dict) $labels $monitoring.alerts.labels | toYaml | nindent 4 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpuplane-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- merge (dict) $labels $monitoring.dashboard.labels | toYaml | nindent 4 }}
data:
  gpuplane.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
