{{- if include "gpuplane.csi.enabled" . }}
{{- $csi := .Values.csi }}
{{- $this := list . "csi-controller" }}
{{- /* The shared templates look a component's values up by its name. */}}
{{- $own := list (dict "Values" (dict "csi-controller" $csi.controller "log" .Values.log)) "csi-controller" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpuplane.metadata" $this | nindent 2 }}
spec:
  # No I/O waits for it. Two are safe, as when a node is cut off, because the LUN has the lock.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "gpuplane.selector" "csi-controller" | nindent 6 }}
  template:
    metadata:
      {{- include "gpuplane.podMetadata" $own | nindent 6 }}
    spec:
      serviceAccountName: gpuplane-csi-controller
      {{- include "gpuplane.csi.pod" (list . "controller") | nindent 6 }}
      tolerations:
        - {key: {{ quote .Values.settings.taintKey }}, operator: Exists, effect: NoSchedule}
        # A dead node's volumes cannot move until this Pod has. Kubernetes would wait five minutes.
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        {{- with $csi.controller.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      containers:
        - {{ include "gpuplane.csi.driver" (list . "controller") | indent 10 | trim }}
            {{- include "gpuplane.env" $own | nindent 12 }}
        {{- range $name := list "provisioner" "attacher" "resizer" ($csi.snapshots.enabled | ternary "snapshotter" "") | compact }}
        - {{ include "gpuplane.csi.sidecar" (list $ $name) | indent 10 | trim }}
            - --leader-election
            - --timeout=2m
            {{- if eq $name "provisioner" }}
            # Calls take turns at the LUN's lock, so more at once would only time out.
            - --worker-threads=8
            # Kubernetes applies a Pod's fsGroup only to a volume whose type it knows.
            - --default-fstype=ext4
            {{- else if eq $name "resizer" }}
            # Volumes grow while in use. This spares it a cache of every Pod.
            - --handle-volume-inuse-error=false
            {{- end }}
        {{- end }}
        - {{ include "gpuplane.csi.sidecar" (list . "livenessProbe") | indent 10 | trim }}
            - --http-endpoint=:{{ int $csi.controller.livenessPort }}
            - --probe-timeout=10s
      volumes:
        - {name: socket, emptyDir: {}}
        {{- include "gpuplane.csi.volumes" . | nindent 8 }}
{{- end }}
