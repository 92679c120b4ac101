{{- $paths := .Values.hostPaths }}
{{- $runtimeClass := .Values.nvidia.runtimeClassName }}
{{- if eq $runtimeClass "auto" }}
{{- $runtimeClass = empty (lookup "node.k8s.io/v1" "RuntimeClass" "" "nvidia") | ternary "" "nvidia" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gputally.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gputally.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gputally.selector" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "gputally.config" . | sha256sum }}
        gputally/level: "off"
        kubectl.kubernetes.io/default-container: daemon
    spec:
      # The daemon reads the pods' processes in /proc, and the drivers give the host's process IDs.
      hostPID: true
      # Only from there can it tell the traffic of a pod on the host's network from the rest of the node's.
      # Without that, such a pod would never be found stalled.
      hostNetwork: true
      serviceAccountName: {{ include "gputally.name" . }}
      # Only the daemon's container gets the token.
      automountServiceAccountToken: false
      securityContext:
        # Kubernetes gives capabilities only to root, and the kubelet's and the runtime's sockets are root's.
        runAsUser: 0
        seccompProfile: {type: RuntimeDefault}
      {{- with $runtimeClass }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      priorityClassName: {{ quote .Values.priorityClassName }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      containers:
        - name: daemon
          {{- include "gputally.image" . | nindent 10 }}
          args: [daemon, --node-name=$(NODE_NAME)]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # NVIDIA's runtime adds its management library for these, and reserves no GPU.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- if .Values.nvidia.mig }}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- end }}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          readinessProbe:
            tcpSocket: {port: metrics}
            periodSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- if .Values.nvidia.libraryDir }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: {{ .Values.nvidia.mig }}
            capabilities:
              drop: [ALL]
              add:
                # Other users' /proc/PID/fd, environ, io, syscall and mem: their counters, waits and stacks.
                - SYS_PTRACE
                # Those files, and the programs whose symbols say where a job waits, can be read by their owners only.
                - DAC_READ_SEARCH
                # The stack of a running thread. The runtime's seccomp profile allows perf_event_open only with this.
                - PERFMON
                {{- if .Values.nvidia.mig }}
                - SYS_ADMIN
                {{- end }}
            {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/gputally, readOnly: true}
            - {name: token, mountPath: /etc/gputally-token, readOnly: true}
            - {name: service-account, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
            # The sockets that the pods' shims reach.
            - {name: runtime, mountPath: {{ quote $paths.runtime }}}
            # The history outlives the pod.
            - {name: history, mountPath: /var/lib/gputally}
            # Pods are found by their cgroups.
            - name: cgroups
              mountPath: /host/cgroup
              readOnly: true
              {{- if semverCompare ">=1.31.0-0" .Capabilities.KubeVersion.Version }}
              recursiveReadOnly: IfPossible
              {{- end }}
            # Who holds which GPU.
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            # The files' names give pods' and containers' names, with no right to list the cluster's pods.
            - {name: pod-logs, mountPath: /var/log/pods, readOnly: true}
            - {name: container-logs, mountPath: /var/log/containers, readOnly: true}
            {{- if .Values.nvidia.libraryDir }}
            - {name: nvidia, mountPath: /usr/local/nvidia/lib64, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
        {{- if .Values.nri.enabled }}
        # NRI's socket is as good as root on the node, so it is kept from the daemon, which parses what jobs write.
        - name: nri-plugin
          {{- include "gputally.image" . | nindent 10 }}
          args:
            - nri-plugin
            - --containers={{ .Values.nri.containers }}
            - --cuda-hip-level={{ .Values.nri.cudaHipLevel }}
            - {{ printf "--shim-dir=%s" $paths.shim | quote }}
          resources:
            requests: {cpu: 10m, memory: 16Mi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/gputally, readOnly: true}
            - {name: nri, mountPath: /var/run/nri, readOnly: true}
            # Whether a new container holds a GPU.
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            # The sources of the pods' two mounts, at the host's own paths.
            - {name: runtime, mountPath: {{ quote $paths.runtime }}}
            - {name: shim, mountPath: {{ quote $paths.shim }}}
        {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "gputally.name" . }}}
        - name: token
          secret: {secretName: {{ include "gputally.secret" . }}, defaultMode: 256}
        - name: service-account
          projected:
            defaultMode: 256
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: pod-resources
          hostPath: {path: {{ quote $paths.podResources }}, type: Directory}
        {{- $made := dict "runtime" $paths.runtime "history" $paths.history }}
        {{- $_ := set $made "pod-logs" (printf "%s/pods" $paths.logs) }}
        {{- $_ := set $made "container-logs" (printf "%s/containers" $paths.logs) }}
        {{- if .Values.nri.enabled }}
        {{- $made = merge $made (dict "nri" $paths.nri "shim" $paths.shim) }}
        {{- end }}
        {{- with .Values.nvidia.libraryDir }}
        {{- $_ := set $made "nvidia" . }}
        {{- end }}
        {{- range $name, $path := $made }}
        - name: {{ $name }}
          hostPath: {path: {{ quote $path }}, type: DirectoryOrCreate}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
