{{/* What the three workloads share. Each takes (list $ "controller"), or "webhook" or "agent". */}}

{{- define "gpuplane.podMetadata" -}}
{{- $own := index (first .).Values (last .) -}}
{{- /* No version here: a new chart that changes nothing in a Pod must not restart it. */ -}}
labels:
  {{- merge (include "gpuplane.selector" (last .) | fromYaml) $own.podLabels | toYaml | nindent 2 }}
{{- with $own.podAnnotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "gpuplane.pod" -}}
{{- $values := (first .).Values -}}
{{- $own := index $values (last .) -}}
serviceAccountName: gpuplane-{{ last . }}
# This token is bound to the Pod and names its node, which the policy on agents relies on.
automountServiceAccountToken: true
# Service links would add variables that start with GPUPLANE_, as settings do.
enableServiceLinks: false
nodeSelector:
  {{- merge (dict "kubernetes.io/os" "linux") $own.nodeSelector | toYaml | nindent 2 }}
{{- include "gpuplane.priorityAndSecrets" (list $values $own) }}
{{- end }}

{{/* Takes all the values, and a component's own. */}}
{{- define "gpuplane.priorityAndSecrets" -}}
{{- with (last .).priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with (first .).image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes $. */}}
{{- define "gpuplane.image" -}}
{{- $image := .Values.image -}}
{{- if $image.digest -}}
image: {{ printf "%s@%s" $image.repository $image.digest | quote }}
{{- else -}}
image: {{ printf "%s:%s" $image.repository ($image.tag | default .Chart.AppVersion) | quote }}
{{- end }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{- define "gpuplane.container" -}}
{{- $root := first . -}}
name: {{ last . }}
{{ include "gpuplane.image" $root }}
args: [{{ last . }}]
resources:
  {{- toYaml (index $root.Values (last .)).resources | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
startupProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 90
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 20
  timeoutSeconds: 10
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: {{ eq (last .) "agent" | ternary 10 5 }}
  timeoutSeconds: 5
{{- end }}

{{/* The end of every `env`. */}}
{{- define "gpuplane.env" -}}
{{- $values := (first .).Values -}}
{{- $own := index $values (last .) -}}
- {name: GPUPLANE_METRICS_ADDRESS, value: ":{{ int $own.metricsPort }}"}
- {name: GPUPLANE_LOG_LEVEL, value: {{ quote $values.log.level }}}
- {name: GPUPLANE_LOG_FORMAT, value: {{ quote $values.log.format }}}
{{- with $own.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* The rest are for the two Deployments. */}}

{{- define "gpuplane.replicatedPod" -}}
{{- $values := (first .).Values -}}
{{- $own := index $values (last .) -}}
{{ include "gpuplane.pod" . }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
tolerations:
  # Where every node hosts a pool, gpuplane's own taint would otherwise keep gpuplane out.
  - {key: {{ quote $values.settings.taintKey }}, operator: Exists, effect: NoSchedule}
  {{- with $own.tolerations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with $own.affinity }}
affinity:
  {{- toYaml . | nindent 2 }}
{{- end }}
# By node alone: the scheduler would ignore a second key, and this one with it, on nodes without that label.
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    matchLabelKeys: [pod-template-hash]
    labelSelector:
      matchLabels:
        {{- include "gpuplane.selector" (last .) | nindent 8 }}
{{- end }}

{{- define "gpuplane.restricted" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "gpuplane.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "gpuplane.metadata" . | nindent 2 }}
spec:
  # Unlike minAvailable, this lets a node with the only replica be drained.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "gpuplane.selector" (last .) | nindent 6 }}
{{- end }}
