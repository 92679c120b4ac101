{{- define "gputally.name" -}}
{{ ternary .Release.Name (printf "%s-gputally" .Release.Name) (contains "gputally" .Release.Name) }}
{{- end }}

{{/* `gputally report --all-nodes` finds the pods by the first of these. */}}
{{- define "gputally.selector" -}}
app.kubernetes.io/name: gputally
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gputally.metadata" -}}
name: {{ include "gputally.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "gputally.selector" . | nindent 2 }}
{{- end }}

{{- define "gputally.secret" -}}
{{ .Values.metrics.existingSecret | default (include "gputally.name" .) }}
{{- end }}

{{- define "gputally.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* The configuration file: what the pod's mounts need, and the site's own keys. */}}
{{- define "gputally.config" -}}
{{- $metrics := dict "listen" (printf "0.0.0.0:%d" (int .Values.metrics.port)) "token_file" "/etc/gputally-token/token" -}}
{{- $kubernetes := dict "service_account" "/var/run/secrets/kubernetes.io/serviceaccount" -}}
{{- $own := dict "runtime_dir" .Values.hostPaths.runtime "state_dir" "/var/lib/gputally" "metrics" $metrics "kubernetes" $kubernetes -}}
{{- mergeOverwrite $own .Values.config | toToml -}}
{{- end }}
