apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gputally.metadata" . | nindent 2 }}
data:
  gputally.toml: |
    {{- include "gputally.config" . | nindent 4 }}
{{- if not .Values.metrics.existingSecret }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace (include "gputally.name" .) }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "gputally.metadata" . | nindent 2 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $earlier }}
{{- end }}
