{{- range .Values.jobNamespaces }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: preflight-client
  namespace: {{ quote . }}
data:
  {{- include "preflight.config" (list $ dict (dict "bench_python" "python3")) | nindent 2 }}
{{- end }}
