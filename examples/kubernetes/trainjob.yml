# Two nodes of eight GPUs under Kubeflow Trainer v2:
#
#   kubectl apply -f trainjob.yml
#
# Put in your own image, which has primus-megatron, and a volume claim that both pods can write to.
# Trainer sets PET_NNODES, PET_NODE_RANK, PET_MASTER_ADDR and PET_MASTER_PORT, and Primus starts the ranks.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: primus
spec:
  mlPolicy:
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
            spec:
              template:
                spec:
                  terminationGracePeriodSeconds: 300  # time to save
                  volumes:
                    - {name: runs, persistentVolumeClaim: {claimName: runs}}
                    - {name: memory, emptyDir: {medium: Memory}}
                  containers:
                    - name: node
                      image: registry.example.com/primus:latest
                      volumeMounts: [{name: runs, mountPath: /runs}, {name: memory, mountPath: /dev/shm}]
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: primus-llama
spec:
  runtimeRef: {kind: TrainingRuntime, name: primus}
  trainer:
    numNodes: 2
    resourcesPerNode:
      limits: {nvidia.com/gpu: 8}
    command: [primus-megatron, train]
    args: [model=llama3.1_8B, data.mock=true, train.global_batch_size=64, launch.restarts=3, output=/runs/llama]
