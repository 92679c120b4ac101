{{- $name := include "gputally.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gputally.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
rules:
  # Verdicts become Events on pods.
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # A pod that exits with an error has not failed if it was being deleted.
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  # These say which GPU a DRA claim means.
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
