# Both containers end after a second, and are started again.
apiVersion: v1
kind: Pod
metadata: {name: restarting, annotations: {gputally/level: states}}
spec:
  containers:
    - {name: libc, image: "localhost/libc:1", args: [exit]}
    - {name: static, image: "localhost/static:1", args: [exit]}
