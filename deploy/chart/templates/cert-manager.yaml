{{- if .Values.webhook.certManager.enabled }}
{{- $this := list . "webhook" }}
{{- $issuer := .Values.webhook.certManager.issuerRef -}}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "gpuplane.metadata" $this | nindent 2 }}
spec:
  secretName: {{ include "gpuplane.certificateSecret" . }}
  dnsNames: [gpuplane-webhook.{{ .Release.Namespace }}.svc]
  usages: [digital signature, server auth]
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  issuerRef:
    {{- $issuer | default (dict "name" "gpuplane-ca" "kind" "Issuer") | toYaml | nindent 4 }}
{{- if not $issuer }}
---
# A CA in between. Were the serving certificate self-signed, each renewal would change caBundle
# before the kubelet had updated the mounted files.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "gpuplane.metadata" (list . "self-signed") | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "gpuplane.metadata" (list . "ca") | nindent 2 }}
spec:
  isCA: true
  commonName: gpuplane-ca
  secretName: gpuplane-ca
  duration: 87600h0m0s
  # With the same key, a renewed CA still vouches for the certificate in use.
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {name: gpuplane-self-signed, kind: Issuer}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "gpuplane.metadata" (list . "ca") | nindent 2 }}
spec:
  ca: {secretName: gpuplane-ca}
{{- end }}
{{- end }}
