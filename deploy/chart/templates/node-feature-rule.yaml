{{- if .Values.nodeFeatureRule.enabled -}}
apiVersion: nfd.k8s-sigs.io/v1alpha1
kind: NodeFeatureRule
metadata:
  {{- include "gpuplane.clusterMetadata" (list . "agent") | nindent 2 }}
spec:
  rules:
    - name: NVIDIA GPU for gpuplane
      labels: {gpu.deckhouse.io/present: "true"}
      matchFeatures:
        - feature: pci.device
          matchExpressions:
            vendor: {op: In, value: ["10de"]}
            # VGA and 3D controllers. NVIDIA's bridges and audio functions have other classes.
            class: {op: In, value: ["0300", "0302"]}
{{- end }}
