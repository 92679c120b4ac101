apiVersion: v1
kind: Pod
metadata: {name: whole}
spec:
  containers:
    - name: main
      image: localhost/libc:1
      resources: {limits: {nvidia.com/gpu: 1}}
---
apiVersion: v1
kind: Pod
metadata: {name: share}
spec:
  containers:
    - name: main
      image: localhost/libc:1
      resources: {limits: {nvidia.com/gpu.shared: 1}}
---
apiVersion: v1
kind: Pod
metadata: {name: mig}
spec:
  containers:
    - name: main
      image: localhost/libc:1
      resources: {limits: {nvidia.com/mig-1g: 1}}
---
apiVersion: v1
kind: Pod
metadata: {name: gke-mig}
spec:
  containers:
    - name: main
      image: localhost/libc:1
      resources: {limits: {example.com/mig: 1}}
---
apiVersion: v1
kind: Pod
metadata: {name: network-card}
spec:
  containers:
    - name: main
      image: localhost/libc:1
      resources: {limits: {example.com/rdma: 1}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata: {name: gpus}
spec:
  driver: gpu.nvidia.com
  nodeName: node-1
  pool: {name: node-1, generation: 1, resourceSliceCount: 1}
  devices: [{name: gpu-0, attributes: {uuid: {string: "@DRA_GPU@"}}}]
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: gpu}
spec: {}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: gpu}
spec: {devices: {requests: [{name: gpu, exactly: {deviceClassName: gpu}}]}}
---
apiVersion: v1
kind: Pod
metadata: {name: claim}
spec:
  resourceClaims: [{name: gpu, resourceClaimName: gpu}]
  containers:
    - name: main
      image: localhost/libc:1
      resources: {claims: [{name: gpu}]}
