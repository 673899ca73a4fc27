{{- if include "gpuplane.csi.enabled" . }}
{{- $csi := .Values.csi }}
{{- $plugin := printf "%s/plugins/lun.gpu.deckhouse.io" $csi.kubeletDir | clean }}
{{- /* The shared templates look a component's values up by its name. */}}
{{- $own := list (dict "Values" (dict "csi-node" $csi.node "log" .Values.log)) "csi-node" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpuplane.metadata" (list . "csi-node") | nindent 2 }}
spec:
  updateStrategy:
    # No surge: a node has one driver. I/O goes on while it has none, but no thin volume is extended.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ toJson $csi.node.maxUnavailable }}}
  selector:
    matchLabels:
      {{- include "gpuplane.selector" "csi-node" | nindent 6 }}
  template:
    metadata:
      {{- include "gpuplane.podMetadata" $own | nindent 6 }}
    spec:
      # Nothing here calls the API server.
      automountServiceAccountToken: false
      # The storage daemons outlive the Pod, and would lose its network.
      hostNetwork: true
      {{- include "gpuplane.csi.pod" (list . "node") | nindent 6 }}
      tolerations:
        {{- toYaml $csi.node.tolerations | nindent 8 }}
      containers:
        - {{ include "gpuplane.csi.driver" (list . "node") | indent 10 | trim }}
            - name: GPUPLANE_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: GPUPLANE_PEER_ADDRESS
              valueFrom:
                fieldRef: {fieldPath: status.hostIP}
            - {name: GPUPLANE_PEER_PORTS, value: {{ quote $csi.peerPorts }}}
            - {name: GPUPLANE_ALLOCATION, value: {{ quote $csi.allocation }}}
            {{- include "gpuplane.env" $own | nindent 12 }}
        - {{ include "gpuplane.csi.sidecar" (list . "registrar") | indent 10 | trim }}
            - {{ printf "--kubelet-registration-path=%s/csi.sock" $plugin | quote }}
        - {{ include "gpuplane.csi.sidecar" (list . "livenessProbe") | indent 10 | trim }}
            - --http-endpoint=127.0.0.1:{{ int $csi.node.livenessPort }}
            - --probe-timeout=10s
      volumes:
        - name: socket
          hostPath: {path: {{ quote $plugin }}, type: DirectoryOrCreate}
        - name: registration
          hostPath: {path: {{ printf "%s/plugins_registry" $csi.kubeletDir | clean | quote }}, type: DirectoryOrCreate}
        - name: kubelet
          hostPath: {path: {{ clean $csi.kubeletDir | quote }}, type: Directory}
        {{- include "gpuplane.csi.volumes" . | nindent 8 }}
{{- end }}
