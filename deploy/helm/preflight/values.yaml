# Change this to `enforce` once `preflight drains` lists only nodes that you would drain yourself.
mode: observe

# The labels of the GPU nodes. Agents run on these, and the server watches these. Empty means all.
nodeSelector: {}

# Up to 8 label keys that place a node in the network, the widest first.
topologyLabels: []

# The text of the site's profiles file. `helm upgrade` forgets a value that it is not given again, so
# keep it in your values file. `preflight doctor` says whether the server could read it.
profiles: ""

# Each of these existing namespaces gets the ConfigMap `preflight-client`. A job's container that
# mounts it at /etc/preflight knows the server's address and CA.
jobNamespaces: []

# As in a pod, such as [{name: registry}].
imagePullSecrets: []

# By default the first install makes a certificate for ten years, and upgrades keep it. A tool that
# uses `helm template`, such as Argo CD, cannot keep it, and needs your own.
tls:
  # Your own Secret, with tls.crt and tls.key for the name preflight-server.NAMESPACE.svc.
  secretName: ""
  # The certificate of the authority that signed it, as PEM text.
  ca: ""

# The volume for SQLite. It survives `helm uninstall`. Use a class with local or block storage, not NFS.
storage:
  size: 50Gi
  className: ""

postgresql:
  # A Secret whose key `url` is postgresql://USER:PASSWORD@HOST/DATABASE. It replaces SQLite.
  secretName: ""

server:
  # No image is published. Build the target `server` of deploy/Dockerfile, and name it here.
  image: ""
  # More than one needs PostgreSQL.
  replicas: 1
  # Any other key of docs/reference/configuration.md, such as {auto_undrain: true}.
  settings: {}
  # The rest are as in a pod. Take a secret setting, such as PREFLIGHT_WEBHOOK, from a Secret in
  # `env`, and mount what `repair_command` needs.
  env: []
  volumes: []
  volumeMounts: []
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  nodeSelector: {}
  tolerations: []

agent:
  # Build the target `agent` of deploy/Dockerfile, and name it here.
  image: ""
  # Any other key of docs/reference/configuration.md, such as {bench_interval: 43200}.
  settings: {}
  # The rest are as in a pod. Set no limits, or the benchmarks will measure them.
  env: []
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  # Preflight's own taint is always tolerated.
  tolerations:
    - {key: amd.com/gpu, operator: Exists}
    - {key: nvidia.com/gpu, operator: Exists}
  # A high one keeps the agent on a full node, but may preempt a job to make room for it.
  priorityClassName: ""
  # NVIDIA's GPUs need NVIDIA's runtime, usually `nvidia`. Name it even if it is the default, so that
  # the agent waits for it on a new node.
  runtimeClassName: ""
