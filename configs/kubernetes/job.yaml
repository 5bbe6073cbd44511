# NOT RUN: this manifest has never been applied to a cluster. The tests check only its arguments.
# Eight pods each dump one share of the units. To change their number, change all four eights.
# Run `hsdump plan` with the same flags first, or every pod tokenizes while it holds a GPU.
apiVersion: batch/v1
kind: Job
metadata:
  name: hsdump
spec:
  completionMode: Indexed
  completions: 8
  parallelism: 8
  backoffLimitPerIndex: 3
  podFailurePolicy:
    rules:
      - action: Ignore  # a pre-emption is not a failure
        onPodConditions:
          - type: DisruptionTarget
      - action: FailJob  # a wrong call would fail again
        onExitCodes: {containerName: hsdump, operator: In, values: [2]}
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 60  # more than --grace
      # An init process becomes process 1. It reaps the engine's processes, and hsdump can be
      # stopped while it plans: the kernel drops a signal that process 1 has no handler for.
      shareProcessNamespace: true
      containers:
        - name: hsdump
          image: registry.example.com/hsdump:latest  # built from the Dockerfile beside this file
          args:
            - run
            - --model=Qwen/Qwen3-8B
            - --input-file=/shared/data/chats
            - --output-dir=/shared/dumps/qwen3-8b
            - --engine=vllm
            - --num-shards=8
            - --shard-id-step=8
            - --shard-id-begin=$(POD_INDEX)
          env:
            - name: POD_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: HF_HOME
              value: /shared/huggingface
          resources:
            requests: {cpu: "8", memory: 64Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: shared}  # ReadWriteMany
        - name: shm  # for tensor parallelism
          emptyDir: {medium: Memory}
