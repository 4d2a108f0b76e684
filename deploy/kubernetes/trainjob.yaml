# indexed-job.yaml for Kubeflow Trainer 2.3 or later, which sets the PET_* variables itself.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: torch-verified
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    torch:
      envInjection:  # without this, only the trainer gets them
        targets:
          - {jobName: node, containerNames: [preflight]}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 0
              template:
                spec:
                  restartPolicy: Never
                  initContainers:
                    - name: preflight
                      image: &image your-training-image
                      command: [sh, -c, 'preflight verify; [ $? != 1 ]']
                      terminationMessagePolicy: FallbackToLogsOnError
                      env:
                        - {name: PREFLIGHT_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
                      resources: &resources  # a TrainJob's resourcesPerNode does not reach it
                        limits: {amd.com/gpu: 8}
                      securityContext: &security
                        capabilities: {add: [IPC_LOCK]}
                      volumeMounts: &mounts
                        - {name: shm, mountPath: /dev/shm}
                  containers:
                    - name: node
                      image: *image
                      resources: *resources
                      securityContext: *security
                      volumeMounts: *mounts
                  volumes:
                    - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef: {kind: TrainingRuntime, name: torch-verified}
  trainer:
    numNodes: 4
    command: [torchrun, train.py]
