# indexed-job.yaml as a JobSet of two Jobs with two pods each. JobSet creates the Service.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train
spec:
  replicatedJobs:
    - name: node
      replicas: 2
      template:
        spec:
          completions: 2
          parallelism: 2
          backoffLimit: 0
          template:
            spec:
              restartPolicy: Never  # with JobSet's default, one pod would retry alone
              initContainers:
                - name: preflight
                  image: &image your-training-image
                  command: [sh, -c, 'preflight verify; [ $? != 1 ]']
                  terminationMessagePolicy: FallbackToLogsOnError
                  env:
                    - {name: PREFLIGHT_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
                    - {name: PET_NNODES, value: "4"}  # in all the Jobs
                    - {name: PET_MASTER_ADDR, value: train-node-0-0.train}
                    # With one replica, leave these two out.
                    - name: JOBSET_JOB_INDEX
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.labels['jobset.sigs.k8s.io/job-index']
                    - name: JOBSET_REPLICAS
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.labels['jobset.sigs.k8s.io/replicatedjob-replicas']
                  resources: &resources
                    limits: {amd.com/gpu: 8}
                  securityContext: &security
                    capabilities: {add: [IPC_LOCK]}
                  volumeMounts: &mounts
                    - {name: shm, mountPath: /dev/shm}
              containers:
                - name: train
                  image: *image
                  command: [torchrun, --nnodes=4, --nproc-per-node=8, --rdzv-backend=c10d,
                            --rdzv-endpoint=train-node-0-0.train, train.py]
                  resources: *resources
                  securityContext: *security
                  volumeMounts: *mounts
              volumes:
                - {name: shm, emptyDir: {medium: Memory}}
