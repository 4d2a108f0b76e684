# A job on four nodes that starts only if `preflight verify` finds no fault in them.
# Replace the image, which needs both PyTorch and Preflight. See docs/reference/verify.md.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # no pod is ready while its init containers run
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  podFailurePolicy:  # a pod that is retried alone has no peers to test with
    rules:
      - action: FailJob
        onExitCodes: {containerName: preflight, operator: In, values: [1]}
  template:
    spec:
      restartPolicy: Never
      subdomain: train
      initContainers:
        - name: preflight
          image: &image your-training-image
          # Only a fault stops the job. Preflight's own failure does not.
          command: [sh, -c, 'preflight verify; [ $? != 1 ]']
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - {name: PREFLIGHT_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - &nnodes {name: PET_NNODES, value: "4"}
            - &master {name: PET_MASTER_ADDR, value: train-0.train}
          # Give it whatever the trainer has: GPUs, RDMA devices, mounts and NCCL_* variables.
          resources: &resources
            limits: {amd.com/gpu: 8}
          securityContext: &security
            capabilities: {add: [IPC_LOCK]}
          volumeMounts: &mounts
            - {name: shm, mountPath: /dev/shm}
      containers:
        - name: train
          image: *image
          command: [torchrun, --node-rank=$(JOB_COMPLETION_INDEX), --nproc-per-node=8, train.py]
          env: [*nnodes, *master]
          resources: *resources
          securityContext: *security
          volumeMounts: *mounts
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
