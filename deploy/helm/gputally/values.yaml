# docs/kubernetes.md describes the chart.

# `make image` builds the image. Push it to your registry, and name that here.
image:
  repository: localhost/gputally
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The keys of docs/configuration.md, such as verdicts: {stall_after: 10m}.
config: {}

# The NRI plug-in, which puts the shim into pods and tells the daemon of their groups.
nri:
  enabled: true
  # The containers that get the shim unless their pod has the annotation gputally/level: gpu, all or none.
  containers: gpu
  # The level of CUDA and HIP in a pod that chooses none: states or full.
  cudaHipLevel: states

# How the daemon gets NVIDIA's driver. AMD's GPUs need nothing.
nvidia:
  # "auto" takes the RuntimeClass "nvidia" if the cluster has one. "" leaves the node's default runtime.
  runtimeClassName: auto
  # Where no runtime adds the driver, as on GKE: the node's directory with libnvidia-ml.so.1.
  # The daemon is then privileged, since nothing else lets it open the GPUs.
  libraryDir: ""
  # Whether to read MIG instances. NVIDIA's runtime allows that only with CAP_SYS_ADMIN.
  mig: false

metrics:
  # The port on each node's own address.
  port: 9411
  # A Secret with the key "token". Without one, the chart makes a token and keeps it over upgrades.
  existingSecret: ""

# These two need the Prometheus Operator. `labels` are those by which your Prometheus selects them.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# Directories of each node.
hostPaths:
  # Sockets, and the plug-in's notes for the daemon.
  runtime: /run/gputally
  history: /var/lib/gputally
  # It must not be mounted noexec.
  shim: /var/lib/gputally-shim
  nri: /var/run/nri
  podResources: /var/lib/kubelet/pod-resources
  # It has the kubelet's "pods" and "containers".
  logs: /var/log

nodeSelector:
  kubernetes.io/os: linux
# GPU nodes are usually tainted.
tolerations:
  - operator: Exists
affinity: {}
priorityClassName: ""

# These are for the daemon's container.
resources:
  requests: {cpu: 20m, memory: 64Mi}
  # Half of this is meant for the daemon. The rest is for its children.
  limits: {memory: 2Gi}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
