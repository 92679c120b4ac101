# The image has only a shell and the C library. PyTorch and the program are on a volume.
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 1
      volumes:
        - {name: code, hostPath: {path: "@REPO@"}}
        - {name: shared, hostPath: {path: /run/train, type: DirectoryOrCreate}}
      containers:
        - name: trainer
          image: localhost/shell:1
          resources: {limits: {nvidia.com/gpu.shared: 1}}
          volumeMounts:
            - {name: code, mountPath: "@REPO@", readOnly: true}
            - {name: shared, mountPath: /shared}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: GLOO_SOCKET_IFNAME, value: eth0}
            - {name: USER, value: root}
            - {name: TMPDIR, value: /shared}
          command:
            - /sh
            - -c
            # The cluster has no DNS.
            - |
              echo $POD_IP >/shared/$JOB_COMPLETION_INDEX
              until [ -s /shared/0 ] && [ -s /shared/1 ]; do sleep 0.1; done
              read -r first </shared/0
              printf '%s\n' "$first first" "$(cat /shared/1) second" >>/etc/hosts
              export RANK=$JOB_COMPLETION_INDEX WORLD_SIZE=2 MASTER_ADDR=$first MASTER_PORT=29500
              exec @REPO@.tools/torch/bin/python @REPO@tests/corpus/programs/ddp.py lock
---
apiVersion: v1
kind: Namespace
metadata: {name: other}
---
apiVersion: v1
kind: Pod
metadata: {name: namesake, namespace: other, labels: {batch.kubernetes.io/job-name: train}}
spec:
  containers: [{name: main, image: "localhost/libc:1", resources: {limits: {nvidia.com/gpu.shared: 1}}}]
