apiVersion: v1
kind: Namespace
metadata: {name: restricted, labels: {pod-security.kubernetes.io/enforce: restricted}}
---
apiVersion: v1
kind: List
items:
  - &pod
    apiVersion: v1
    kind: Pod
    metadata: {name: gpu, namespace: restricted}
    spec:
      containers:
        - &container
          name: main
          image: localhost/libc:1
          resources: {limits: {nvidia.com/gpu.shared: 1}}
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
  - <<: *pod
    metadata: {name: no-gpu, namespace: restricted}
    spec:
      containers: [{<<: *container, resources: {}}]
  - <<: *pod
    metadata: {name: opts-in, namespace: restricted, annotations: {gputally/level: "States"}}
    spec:
      containers: [{<<: *container, resources: {}}]
  - <<: *pod
    metadata: {name: opts-out, namespace: restricted, annotations: {gputally/level: "off"}}
    spec:
      containers: [{<<: *container}]
  - <<: *pod
    metadata: {name: mistyped, namespace: restricted, annotations: {gputally/level: "false"}}
    spec:
      containers: [{<<: *container}]
  - <<: *pod
    metadata: {name: static, namespace: restricted}
    spec:
      containers: [{<<: *container, image: "localhost/static:1"}]
  - <<: *pod
    metadata: {name: crashes, namespace: restricted}
    spec:
      restartPolicy: Never
      containers: [{<<: *container, args: [crash]}]
  - <<: *pod
    metadata: {name: in-the-way, namespace: restricted}
    spec:
      volumes: [{name: v, emptyDir: {}}]
      containers: [{<<: *container, volumeMounts: [{name: v, mountPath: /.gputally, readOnly: true}]}]
