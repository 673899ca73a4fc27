{{- $this := list . "controller" }}
{{- $settings := .Values.settings }}
{{- if eq (eq $settings.deviceApproval.mode "Selector") (empty $settings.deviceApproval.selector) }}
{{- fail "settings.deviceApproval: the mode Selector and a selector go together" }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpuplane.metadata" $this | nindent 2 }}
spec:
  replicas: {{ int .Values.controller.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "gpuplane.selector" "controller" | nindent 6 }}
  template:
    metadata:
      {{- include "gpuplane.podMetadata" $this | nindent 6 }}
    spec:
      {{- include "gpuplane.replicatedPod" $this | nindent 6 }}
      containers:
        - {{ include "gpuplane.container" $this | indent 10 | trim }}
          {{- include "gpuplane.restricted" . | nindent 10 }}
          ports:
            - {name: metrics, containerPort: {{ int .Values.controller.metricsPort }}}
          env:
            - {name: GPUPLANE_NAMESPACE, value: {{ quote .Release.Namespace }}}
            - {name: GPUPLANE_TAINT_KEY, value: {{ quote $settings.taintKey }}}
            - {name: GPUPLANE_APPROVAL_MODE, value: {{ quote $settings.deviceApproval.mode }}}
            {{- with $settings.deviceApproval.selector }}
            - {name: GPUPLANE_APPROVAL_SELECTOR, value: {{ toJson . | quote }}}
            {{- end }}
            {{- with $settings.deviceApproval.namespaces }}
            - {name: GPUPLANE_APPROVAL_NAMESPACE, value: {{ join " " . | quote }}}
            {{- end }}
            - {name: GPUPLANE_CONCURRENCY, value: {{ int $settings.concurrency | quote }}}
            - {name: GPUPLANE_QPS, value: {{ toJson $settings.qps | quote }}}
            - {name: GPUPLANE_BURST, value: {{ int $settings.burst | quote }}}
            - {name: GPUPLANE_LEASE_SECONDS, value: {{ int $settings.leaseSeconds | quote }}}
            {{- include "gpuplane.env" $this | nindent 12 }}
---
{{ include "gpuplane.disruptionBudget" $this }}
