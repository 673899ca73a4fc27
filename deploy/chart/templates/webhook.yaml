{{- $this := list . "webhook" }}
{{- $webhook := .Values.webhook }}
{{- if eq (int $webhook.port) (int $webhook.metricsPort) }}
{{- fail "webhook.port and webhook.metricsPort must differ" }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpuplane.metadata" $this | nindent 2 }}
spec:
  replicas: {{ int $webhook.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "gpuplane.selector" "webhook" | nindent 6 }}
  template:
    metadata:
      {{- include "gpuplane.podMetadata" $this | nindent 6 }}
    spec:
      {{- include "gpuplane.replicatedPod" $this | nindent 6 }}
      terminationGracePeriodSeconds: {{ add (int $webhook.drainSeconds) 25 }}
      containers:
        - {{ include "gpuplane.container" $this | indent 10 | trim }}
          {{- include "gpuplane.restricted" . | nindent 10 }}
          ports:
            - {name: https, containerPort: {{ int $webhook.port }}}
            - {name: metrics, containerPort: {{ int $webhook.metricsPort }}}
          env:
            - {name: GPUPLANE_NAMESPACE, value: {{ quote .Release.Namespace }}}
            - {name: GPUPLANE_TAINT_KEY, value: {{ quote .Values.settings.taintKey }}}
            - {name: GPUPLANE_LISTEN, value: ":{{ int $webhook.port }}"}
            - {name: GPUPLANE_DRAIN_SECONDS, value: {{ int $webhook.drainSeconds | quote }}}
            - {name: GPUPLANE_CERT_DIR, value: /certificate}
            {{- if not $webhook.certManager.enabled }}
            - {name: GPUPLANE_CERTIFICATE_SECRET, value: {{ include "gpuplane.certificateSecret" . }}}
            {{- end }}
            {{- include "gpuplane.env" $this | nindent 12 }}
          volumeMounts:
            - {name: certificate, mountPath: /certificate, readOnly: {{ $webhook.certManager.enabled }}}
      volumes:
        {{- if $webhook.certManager.enabled }}
        - name: certificate
          secret: {secretName: {{ include "gpuplane.certificateSecret" . }}}
        {{- else }}
        # In memory, so that the key never reaches the node's disk.
        - name: certificate
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "gpuplane.metadata" $this | nindent 2 }}
spec:
  selector:
    {{- include "gpuplane.selector" "webhook" | nindent 4 }}
  ports:
    - {name: https, port: {{ int $webhook.servicePort }}, targetPort: https}
---
{{ include "gpuplane.disruptionBudget" $this }}
