{{- /* No caBundle is rendered, so a sync has none to put back. The webhook, or cert-manager, fills it in. */}}
{{- $namespace := .Release.Namespace }}
{{- /* An upgrade with --reuse-values from an older chart has no such value. */}}
{{- $schedulers := (.Values.dra | default dict).schedulerUsers | default (list "system:kube-scheduler") | join "', '" }}
{{- $text := .Files.Get "files/admission.yaml" | replace "serviceaccount:gpuplane-system:" (printf "serviceaccount:%s:" $namespace) }}
{{- $rules := $text | replace "'system:kube-scheduler'" (printf "'%s'" $schedulers) | fromYaml }}
{{- range $item := $rules.items }}
{{- $_ := set $item.metadata "labels" (include "gpuplane.labels" $ | fromYaml) }}
{{- range $item.webhooks }}
{{- $_ := set .clientConfig.service "namespace" $namespace }}
{{- $_ := set .clientConfig.service "port" (int $.Values.webhook.servicePort) }}
{{- end }}
{{- if and $item.webhooks $.Values.webhook.certManager.enabled }}
{{- $_ := set $item.metadata "annotations" (dict "cert-manager.io/inject-ca-from" (printf "%s/gpuplane-webhook" $namespace)) }}
{{- end }}
---
{{ toYaml $item }}
{{- end }}
