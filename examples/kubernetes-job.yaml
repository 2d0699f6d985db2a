# The check wraps the trainer's own command: an init container would have other limits, mounts and GPUs.
apiVersion: batch/v1
kind: Job
metadata:
  name: finetune
spec:
  podFailurePolicy:
    rules:
      - action: FailJob  # 125 is preflight's stop, and a retry would meet the same
        onExitCodes: {containerName: trainer, operator: In, values: [125]}
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: trainer
          image: finetune:latest  # yours, with preflight installed: see docker/Dockerfile
          command: [preflight, run, --, torchrun, --nproc-per-node=8, train.py, --bf16]
          # `kubectl describe pod` shows the end of the log, which is where the fixes and the verdict are.
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits: {nvidia.com/gpu: 8, memory: 512Gi}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm  # without it /dev/shm holds 64 MiB
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
