{{- if not .Values.tls.secretName }}
{{- include "preflight.loadTls" . -}}
apiVersion: v1
kind: Secret
metadata:
  name: preflight-generated-tls
type: kubernetes.io/tls
data: {{ toJson .tls }}
{{- end }}
