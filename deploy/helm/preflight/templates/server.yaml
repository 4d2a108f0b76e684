{{- $server := .Values.server }}
{{- $postgresql := .Values.postgresql.secretName }}
{{- if and (gt (int $server.replicas) 1) (not $postgresql) }}
  {{- fail "SQLite allows one server; set server.replicas to 1, or set postgresql.secretName" }}
{{- end }}
{{- $selector := list }}
{{- range $key, $value := .Values.nodeSelector }}
  {{- $selector = append $selector (printf "%s=%v" $key $value) }}
{{- end }}
{{- $fixed := dict
  "kubernetes" true
  "mode" .Values.mode
  "node_selector" $selector
  "topology_labels" .Values.topologyLabels
  "state_dir" "/var/lib/preflight"
  "port" 8420
  "tls_cert" "/etc/preflight-tls/tls.crt"
  "tls_key" "/etc/preflight-tls/tls.key"
}}
{{- if .Values.profiles }}
  {{- $_ := set $fixed "profiles" "/etc/preflight/profiles.toml" }}
{{- end }}
{{- $chosen := mergeOverwrite (dict "host" "0.0.0.0") $server.settings }}
{{- $config := include "preflight.config" (list . $fixed $chosen) -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: preflight-server
data:
  {{- $config | nindent 2 }}
  profiles.toml: {{ quote .Values.profiles }}
---
apiVersion: v1
kind: Service
metadata:
  name: preflight-server
  labels: {{ include "preflight.labels" "server" }}
spec:
  selector: {{ include "preflight.labels" "server" }}
  ports:
    - {name: https, port: 8420, targetPort: https}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: preflight-server
  labels: {{ include "preflight.labels" "server" }}
spec:
  replicas: {{ $server.replicas }}
  # On PostgreSQL too, since a server refuses to start beside one with another mode or budget.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{ include "preflight.labels" "server" }}
  template:
    metadata:
      labels: {{ include "preflight.labels" "server" }}
      annotations:
        checksum/config: {{ sha256sum $config | quote }}
    spec:
      serviceAccountName: preflight-server
      # A Service named `preflight` would set PREFLIGHT_PORT.
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ include "preflight.nodeSelector" $server.nodeSelector }}
      {{- with .Values.nodeSelector }}
      # A repair waits for every pod to leave its node, and would wait for this one too.
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            {{- range $key, $value := . }}
            - weight: 100
              preference:
                matchExpressions: [{key: {{ quote $key }}, operator: NotIn, values: [{{ quote $value }}]}]
            {{- end }}
      {{- end }}
      # Only the server lifts our taint, so the taint must never keep it from starting.
      tolerations: {{ include "preflight.tolerations" $server.tolerations }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: {{ $server.image | default (print "localhost/preflight-server:" .Chart.AppVersion) | quote }}
          command: [preflight, server]
          env:
            - {name: PREFLIGHT_CONFIG, value: /etc/preflight/preflight.toml}
            {{- if $postgresql }}
            - name: PREFLIGHT_DB
              valueFrom:
                secretKeyRef: {name: {{ quote $postgresql }}, key: url}
            {{- end }}
            {{- range $server.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: https, containerPort: 8420}
          # It listens only once it has upgraded the database.
          startupProbe: {tcpSocket: {port: https}, periodSeconds: 5, failureThreshold: 360}
          # /healthz fails while the database is down, which a restart would not cure.
          livenessProbe: {tcpSocket: {port: https}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {scheme: HTTPS, port: https, path: /healthz}, timeoutSeconds: 5}
          resources: {{ toJson $server.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/preflight, readOnly: true}
            - {name: tls, mountPath: /etc/preflight-tls, readOnly: true}
            - {name: state, mountPath: /var/lib/preflight}
            - {name: tmp, mountPath: /tmp}
            {{- range $server.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: preflight-server}}
        - name: tls
          secret:
            secretName: {{ .Values.tls.secretName | default "preflight-generated-tls" | quote }}
            defaultMode: 0440
        {{- if $postgresql }}
        - {name: state, emptyDir: {}}
        {{- else }}
        - {name: state, persistentVolumeClaim: {claimName: preflight-server}}
        {{- end }}
        - {name: tmp, emptyDir: {}}
        {{- range $server.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- if not $postgresql }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: preflight-server
  annotations:
    # It holds every part's history, and the reasons for the taints that stand.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.storage.size }}}
{{- end }}
