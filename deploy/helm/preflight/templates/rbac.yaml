# The agent has no role. Its account only proves to the server which node a pod is on.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: preflight-agent
automountServiceAccountToken: false
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: preflight-server
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: preflight-server
rules:
  # The taint, and the condition that gives its reason.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  # Whether a node's GPUs are free.
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  # Which node an agent is on.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  # For `preflight doctor`: whether the GPU driver's pods tolerate the taint.
  - {apiGroups: [apps], resources: [daemonsets], verbs: [list]}
  - {apiGroups: [kmm.sigs.x-k8s.io], resources: [modules], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: preflight-server
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: preflight-server}
subjects:
  - {kind: ServiceAccount, name: preflight-server, namespace: {{ .Release.Namespace | quote }}}
---
# A node has no namespace, so its events go in `default`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: preflight-server
  namespace: default
rules:
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: preflight-server
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: preflight-server}
subjects:
  - {kind: ServiceAccount, name: preflight-server, namespace: {{ .Release.Namespace | quote }}}
