apiVersion: v1
kind: Pod
metadata: {name: curious}
spec:
  terminationGracePeriodSeconds: 0
  volumes:
    - {name: sockets, hostPath: {path: /run/gputally}}
    - {name: binary, hostPath: {path: "@BINARY@"}}
    - {name: libraries, hostPath: {path: /lib}}
  containers:
    - name: main
      image: localhost/shell:1
      resources: {limits: {nvidia.com/gpu.shared: 1}}
      command: [/sh, -c, sleep 600]
      volumeMounts:
        - {name: sockets, mountPath: /run/gputally, readOnly: true}
        - {name: binary, mountPath: /gputally, readOnly: true}
        - {name: libraries, mountPath: /lib, readOnly: true}
