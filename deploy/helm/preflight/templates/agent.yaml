{{- $agent := .Values.agent }}
{{- $chosen := mergeOverwrite (dict "bench_python" "python3") $agent.settings }}
{{- $config := include "preflight.config" (list . (dict "state_dir" "/var/lib/preflight") $chosen) -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: preflight-agent
data:
  {{- $config | nindent 2 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: preflight-agent
  labels: {{ include "preflight.labels" "agent" }}
spec:
  selector:
    matchLabels: {{ include "preflight.labels" "agent" }}
  # With the default of one, a single dead node would stop the rollout.
  updateStrategy: {rollingUpdate: {maxUnavailable: 10%}}
  # So that an agent that cannot start stops it.
  minReadySeconds: 30
  template:
    metadata:
      labels: {{ include "preflight.labels" "agent" }}
      annotations:
        checksum/config: {{ sha256sum $config | quote }}
    spec:
      serviceAccountName: preflight-agent
      automountServiceAccountToken: false
      # A Service named `preflight` would set PREFLIGHT_PORT.
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ include "preflight.nodeSelector" .Values.nodeSelector }}
      tolerations: {{ include "preflight.tolerations" $agent.tolerations }}
      {{- with $agent.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with $agent.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      # To tell whose processes hold GPU memory, and to reach the host's files through process 1.
      hostPID: true
      # For the NICs' counters, and their benchmark.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: agent
          image: {{ $agent.image | default (print "localhost/preflight-agent:" .Chart.AppVersion) | quote }}
          command: [/opt/preflight/bin/preflight, agent]
          env:
            - {name: PREFLIGHT_CONFIG, value: /etc/preflight/preflight.toml}
            - {name: PREFLIGHT_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: PREFLIGHT_TOKEN_FILE, value: /run/secrets/preflight/token}
            - {name: PREFLIGHT_HOST_PID, value: "1"}
            {{- range $agent.env }}
            - {{ toJson . }}
            {{- end }}
          resources: {{ toJson $agent.resources }}
          # No capability opens a device. The only other way is to request the GPUs, which would take
          # them from jobs.
          securityContext: {privileged: true, runAsUser: 0}
          # The default would make a file in the host's /dev.
          terminationMessagePath: /run/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/preflight, readOnly: true}
            - {name: token, mountPath: /run/secrets/preflight, readOnly: true}
            - {name: state, mountPath: /var/lib/preflight}
            - {name: dev, mountPath: /dev}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: config, configMap: {name: preflight-agent}}
        - name: token
          projected:
            defaultMode: 0400
            sources:
              - serviceAccountToken: {audience: preflight, path: token}
        # Unsent reports, pending tests and `preflight off` must outlast the pod.
        - {name: state, hostPath: {path: /var/lib/preflight, type: DirectoryOrCreate}}
        # A container's own /dev lacks the devices of a driver that is loaded after it starts.
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        # RCCL and NCCL need more than a container's 64 MiB.
        - {name: shm, emptyDir: {medium: Memory}}
