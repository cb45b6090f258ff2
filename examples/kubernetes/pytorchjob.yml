# Two nodes of eight GPUs under the Kubeflow Training Operator:
#
#   kubectl apply -f pytorchjob.yml
#
# Put in your own image, which has primus-megatron, and a volume claim that both pods can write to.
# The operator sets MASTER_ADDR, MASTER_PORT, PET_NNODES and PET_NODE_RANK, and Primus starts the ranks.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: primus-llama
spec:
  runPolicy:
    backoffLimit: 6
  pytorchReplicaSpecs:
    Master: &node
      replicas: 1
      restartPolicy: OnFailure
      template:
        spec:
          terminationGracePeriodSeconds: 300  # an evicted pod saves first
          containers:
            - name: pytorch
              image: registry.example.com/primus:latest
              command: [primus-megatron, train]
              args:
                - model=llama3.1_8B
                - data.mock=true
                - train.global_batch_size=64
                - launch.restarts=3
                - output=/shared/runs/llama
              resources:
                limits:
                  nvidia.com/gpu: 8  # or amd.com/gpu
              volumeMounts:
                - {name: shared, mountPath: /shared}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: shared
              persistentVolumeClaim: {claimName: shared}
            - name: shm
              emptyDir: {medium: Memory}
    Worker:
      <<: *node
      replicas: 1  # the nodes beside the master
