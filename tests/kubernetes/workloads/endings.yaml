apiVersion: batch/v1
kind: Job
metadata: {name: retried}
spec:
  template:
    metadata: {annotations: {gputally/level: states}}
    spec:
      restartPolicy: Never
      volumes: [{name: shared, hostPath: {path: /run/retried, type: DirectoryOrCreate}}]
      containers:
        - {name: main, image: "localhost/libc:1", args: [fail-once], volumeMounts: [{name: shared, mountPath: /shared}]}
---
apiVersion: v1
kind: Pod
metadata: {name: deleted, annotations: {gputally/level: states}}
spec:
  containers:
    - name: main
      image: localhost/libc:1
      env: [{name: FAIL_ON_SIGNAL, value: "1"}, {name: RANK, value: "0"}, {name: WORLD_SIZE, value: "1"}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: sweep}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimitPerIndex: 0
  template:
    metadata: {annotations: {gputally/level: states}}
    spec:
      restartPolicy: Never
      volumes: [{name: shared, hostPath: {path: /run/sweep, type: DirectoryOrCreate}}]
      containers:
        - name: main
          image: localhost/libc:1
          args: [fail-once]
          env: [{name: STAY, value: "1"}]
          volumeMounts: [{name: shared, mountPath: /shared}]
