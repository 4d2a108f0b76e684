{{/* The labels of one component, which also select its pods. */}}
{{- define "preflight.labels" -}}
{app.kubernetes.io/name: preflight, app.kubernetes.io/component: {{ . }}}
{{- end }}

{{/* A node selector. `--set` makes a boolean of `true`, but a label's value is a string. */}}
{{- define "preflight.nodeSelector" -}}
{ {{- range $key, $value := . }}{{ quote $key }}: {{ quote $value }}, {{ end -}} }
{{- end }}

{{/* These tolerations, and that of our own taint. */}}
{{- define "preflight.tolerations" -}}
{{ prepend (. | default list) (dict "key" "preflight-unhealthy" "operator" "Exists") | toJson }}
{{- end }}

{{/*
Sets .tls to the certificates and the key, in base64. The first template to ask makes them, unless
an earlier install has. The authority's own key is not kept, so it can sign nothing else.
*/}}
{{- define "preflight.loadTls" -}}
{{- $own := .Values.tls }}
{{- if ne (empty $own.secretName) (empty $own.ca) }}
  {{- fail "set both tls.secretName and tls.ca, or neither" }}
{{- else if $own.ca }}
  {{- if or (contains "PRIVATE KEY" $own.ca) (not (contains "BEGIN CERTIFICATE" $own.ca)) }}
    {{- fail "tls.ca must hold a PEM certificate and no key; use --set-file tls.ca=FILE" }}
  {{- end }}
  {{- $_ := set . "tls" (dict "ca.crt" (b64enc $own.ca)) }}
{{- else if not .tls }}
  {{- $data := (lookup "v1" "Secret" .Release.Namespace "preflight-generated-tls").data }}
  {{- if not $data }}
    {{- $name := printf "preflight-server.%s.svc" .Release.Namespace }}
    {{- $ca := genCA "Preflight CA" 3650 }}
    {{- $leaf := genSignedCert "preflight-server" (list "127.0.0.1") (list $name "localhost") 3650 $ca }}
    {{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $leaf.Cert) "tls.key" (b64enc $leaf.Key) }}
  {{- end }}
  {{- $_ := set . "tls" $data }}
{{- end }}
{{- end }}

{{/*
The files of /etc/preflight, as a ConfigMap's data. Takes the root, the settings that the chart
fixes, and those that the user may choose.

The CA is not mounted from the Secret, since a node may read the whole of any Secret that its pods use.
*/}}
{{- define "preflight.config" -}}
{{- $root := index . 0 }}
{{- $address := printf "https://preflight-server.%s.svc:8420" $root.Release.Namespace }}
{{- $fixed := merge (dict "server" $address "ca" "/etc/preflight/ca.crt") (index . 1) }}
{{- /* An operator may have to build the GPU driver after a boot. */}}
{{- $chosen := mergeOverwrite (dict "boot_grace" 1800) (index . 2) }}
{{- range $key, $_ := $chosen }}
  {{- if or (hasKey $fixed $key) (has $key (list "db" "node" "profiles" "state_dir" "token" "token_file")) }}
    {{- fail (printf "take `%s` out of `settings`: the chart sets it, as values.yaml describes" $key) }}
  {{- else if eq $key "webhook" }}
    {{- fail "`webhook` is a secret; set PREFLIGHT_WEBHOOK from a Secret in server.env" }}
  {{- end }}
{{- end }}
{{- include "preflight.loadTls" $root -}}
preflight.toml: {{ merge $fixed $chosen | toToml | quote }}
ca.crt: {{ index $root.tls "ca.crt" | b64dec | quote }}
{{- end }}
