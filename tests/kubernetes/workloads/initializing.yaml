apiVersion: v1
kind: Pod
metadata: {name: initializing}
spec:
  initContainers: [{name: first, image: "localhost/libc:1", resources: {limits: {example.com/gpu: 1}}}]
  containers: [{name: main, image: "localhost/libc:1"}]
