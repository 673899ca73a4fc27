{{- $this := list . "agent" }}
{{- $agent := .Values.agent }}
{{- $hami := $agent.hami | default dict }}
{{- $hamiDir := $hami.dir | default "/var/lib/gpuplane/hami" | clean }}
{{- /* All but device-plugins/ move with the kubelet's --root-dir. */}}
{{- $kubeletRoot := $agent.podResourcesDir | default (printf "%s/pod-resources" $agent.kubeletDir) | clean | dir -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpuplane.metadata" $this | nindent 2 }}
spec:
  updateStrategy:
    # No surge: two agents on one node would take each other's sockets.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ toJson $agent.maxUnavailable }}}
  selector:
    matchLabels:
      {{- include "gpuplane.selector" "agent" | nindent 6 }}
  template:
    metadata:
      {{- include "gpuplane.podMetadata" $this | nindent 6 }}
    spec:
      {{- include "gpuplane.pod" $this | nindent 6 }}
      {{- with $agent.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      # A node labelled enabled=false keeps its agent, which has GPUs to withdraw and restore there.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: gpu.deckhouse.io/present, operator: In, values: ["true"]}
      tolerations:
        {{- toYaml $agent.tolerations | nindent 8 }}
      containers:
        - {{ include "gpuplane.container" $this | indent 10 | trim }}
          # It opens every GPU's device node, and MIG changes need CAP_SYS_ADMIN.
          securityContext:
            privileged: true
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
          ports:
            - {name: metrics, containerPort: {{ int $agent.metricsPort }}}
          env:
            - name: GPUPLANE_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: GPUPLANE_HARDWARE, value: {{ quote $agent.hardware }}}
            - {name: GPUPLANE_KUBELET_DIR, value: /var/lib/kubelet}
            - {name: GPUPLANE_HOST_ROOT, value: /host}
            - {name: GPUPLANE_DRIVER_ROOT, value: {{ join " " $agent.driverRoots | quote }}}
            {{- /* An upgrade with --reuse-values from an older chart has none of these values. */}}
            - {name: GPUPLANE_INJECTION, value: {{ $agent.injection | default "env" | quote }}}
            - {name: GPUPLANE_CDI_DIR, value: /var/run/cdi}
            {{- if $hami.library }}
            - {name: GPUPLANE_HAMI_LIBRARY, value: {{ quote $hami.library }}}
            - {name: GPUPLANE_HAMI_DIR, value: {{ quote $hamiDir }}}
            {{- end }}
            {{- if kindIs "slice" $agent.applicationXids }}
            - {name: GPUPLANE_APPLICATION_XIDS, value: {{ join "," $agent.applicationXids | default "none" | quote }}}
            {{- end }}
            {{- if $agent.runtimeClassName }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            - {name: NVIDIA_MIG_CONFIG_DEVICES, value: all}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- else }}
            # Where NVIDIA's runtime is the default, asking it for GPUs would fail on a node with no driver.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            {{- end }}
            {{- include "gpuplane.env" $this | nindent 12 }}
          volumeMounts:
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: plugins-registry, mountPath: /var/lib/kubelet/plugins_registry}
            # Under env too: Pods that started under cdi need their specs for as long as they live.
            - {name: cdi, mountPath: /var/run/cdi}
            {{- if $hami.library }}
            # At the node's own path, which the agent passes on to the kubelet.
            - {name: hami, mountPath: {{ quote $hamiDir }}}
            {{- end }}
            # A driver container mounts its files on the node, perhaps long after the agent has started.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
      volumes:
        # Folders, not sockets: a kubelet that restarts makes its sockets anew.
        - name: device-plugins
          hostPath: {path: {{ printf "%s/device-plugins" $agent.kubeletDir | clean | quote }}, type: Directory}
        - name: pod-resources
          hostPath:
            path: {{ $agent.podResourcesDir | default (printf "%s/pod-resources" $agent.kubeletDir) | clean | quote }}
            type: Directory
        - name: plugins-registry
          hostPath: {path: {{ printf "%s/plugins_registry" $kubeletRoot | clean | quote }}, type: DirectoryOrCreate}
        - name: cdi
          hostPath: {path: {{ $agent.cdiDir | default "/var/run/cdi" | clean | quote }}, type: DirectoryOrCreate}
        {{- if $hami.library }}
        - name: hami
          hostPath: {path: {{ quote $hamiDir }}, type: DirectoryOrCreate}
        {{- end }}
        - name: host
          hostPath: {path: /, type: Directory}
