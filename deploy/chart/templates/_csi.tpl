{{/* What the storage driver's two workloads share. Unless it says otherwise, each takes (list $ "controller"), or "node". */}}

{{/* Takes $. Not empty if the driver is on. An upgrade that reuses an older chart's values has no `csi`. */}}
{{- define "gpuplane.csi.enabled" -}}
{{- with .Values.csi }}
{{- if .enabled }}
{{- if not .sidecars.registry }}
{{- fail "csi.sidecars.registry: name the registry that your nodes pull Kubernetes' CSI sidecars from, as HOST/PATH. See docs/storage.md" }}
{{- end }}
{{- if eq (empty .volumeGroup) (empty .trialFileSize) }}
{{- fail "csi: set either volumeGroup, or for a trial on one node trialFileSize" }}
{{- end }}
{{- if or (eq (int .controller.metricsPort) (int .controller.livenessPort)) (eq (int .node.metricsPort) (int .node.livenessPort)) }}
{{- fail "csi: metricsPort and livenessPort must differ" }}
{{- end }}
{{- $first := splitList "-" .peerPorts | first | int }}
{{- $last := splitList "-" .peerPorts | last | int }}
{{- if or (gt $first $last) (gt $last 65535) }}
{{- fail "csi.peerPorts: give FIRST-LAST, in order and up to 65535" }}
{{- end }}
{{- range list .node.metricsPort .node.livenessPort }}
{{- if and (le $first (int .)) (le (int .) $last) }}
{{- fail "csi.peerPorts must leave out csi.node.metricsPort and csi.node.livenessPort" }}
{{- end }}
{{- end -}}
true
{{- end }}
{{- end }}
{{- end }}

{{- define "gpuplane.csi.pod" -}}
{{- $values := (first .).Values -}}
{{- $own := index $values.csi (last .) -}}
# The driver runs the node's own programs, in the namespaces of the node's first process.
hostPID: true
enableServiceLinks: false
nodeSelector:
  {{- merge (dict "kubernetes.io/os" "linux") $own.nodeSelector $values.csi.nodeSelector | toYaml | nindent 2 }}
{{- include "gpuplane.priorityAndSecrets" (list $values $own) }}
# The driver's socket is root's.
securityContext: {runAsUser: 0, runAsGroup: 0}
{{- end }}

{{/* Ends within `env`. */}}
{{- define "gpuplane.csi.driver" -}}
{{- $root := first . -}}
{{- $csi := $root.Values.csi -}}
{{- $own := index $csi (last .) -}}
name: driver
{{ include "gpuplane.image" $root }}
args: [csi, {{ last . }}]
resources:
  {{- toYaml $own.resources | nindent 2 }}
securityContext: {privileged: true, readOnlyRootFilesystem: true}
# The usual one would be made in the node's /dev.
terminationMessagePath: /termination-log
terminationMessagePolicy: FallbackToLogsOnError
ports:
  - {name: metrics, containerPort: {{ int $own.metricsPort }}}
# The catalog may be locked by a node that has died, until that node's lease expires.
startupProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 300
livenessProbe:
  httpGet: {path: /healthz, port: {{ int $own.livenessPort }}{{ if eq (last .) "node" }}, host: 127.0.0.1{{ end }}}
  periodSeconds: 20
  timeoutSeconds: 15
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 10
  timeoutSeconds: 5
volumeMounts:
  - {name: socket, mountPath: /csi}
  # The rest are at the node's own paths, and follow the mounts that the node's programs make.
  - {name: dev, mountPath: /dev}
  - {name: state, mountPath: {{ clean $csi.stateDir | quote }}, mountPropagation: HostToContainer}
  {{- if eq (last .) "node" }}
  - {name: kubelet, mountPath: {{ clean $csi.kubeletDir | quote }}, mountPropagation: HostToContainer}
  {{- end }}
env:
  - {name: GPUPLANE_SOCKET, value: /csi/csi.sock}
  - {name: GPUPLANE_ENTER_HOST, value: "true"}
  - {name: GPUPLANE_STATE_DIR, value: {{ clean $csi.stateDir | quote }}}
  {{- if $csi.volumeGroup }}
  - {name: GPUPLANE_VOLUME_GROUP, value: {{ quote $csi.volumeGroup }}}
  - {name: GPUPLANE_NO_WATCHDOG, value: {{ not $csi.requireWatchdog | quote }}}
  {{- with $csi.devices }}
  - {name: GPUPLANE_DEVICE, value: {{ join " " . | quote }}}
  {{- end }}
  {{- else }}
  - {name: GPUPLANE_FILE, value: {{ printf "%s/trial-lun" $csi.stateDir | clean | quote }}}
  - {name: GPUPLANE_FILE_SIZE, value: {{ quote $csi.trialFileSize }}}
  {{- end }}
  - {name: GPUPLANE_GROWTH, value: {{ quote $csi.growth }}}
{{- end }}

{{/* Takes (list $ name), with a key of csi.sidecars. Ends within `args`. */}}
{{- define "gpuplane.csi.sidecar" -}}
{{- $values := (first .).Values -}}
{{- $sidecars := $values.csi.sidecars -}}
name: {{ kebabcase (last .) }}
image: {{ printf "%s/%s" (trimSuffix "/" $sidecars.registry) (index $sidecars (last .)) | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
resources:
  {{- toYaml $sidecars.resources | nindent 2 }}
{{ include "gpuplane.restricted" . }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: socket, mountPath: /csi}
  {{- if eq (last .) "registrar" }}
  - {name: registration, mountPath: /registration}
  {{- end }}
args:
  - --csi-address=/csi/csi.sock
{{- end }}

{{/* Takes $. */}}
{{- define "gpuplane.csi.volumes" -}}
- name: dev
  hostPath: {path: /dev, type: Directory}
- name: state
  hostPath: {path: {{ clean .Values.csi.stateDir | quote }}, type: DirectoryOrCreate}
{{- end }}
