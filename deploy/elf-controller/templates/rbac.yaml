{{- $name := .Release.Name }}
{{- if not .Values.podSpec.serviceAccountName }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ quote $name }}
  labels: {{- include "controller.labels" . | nindent 4 }}
---
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ quote $name }}
  labels: {{- include "controller.labels" . | nindent 4 }}
rules:
  # Who leads. RBAC cannot limit `create` to a name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, patch], resourceNames: [{{ quote $name }}]}
  # The jobs' state.
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, create, patch, delete]}
  # The leader's label, and a peer on a lost node.
  - {apiGroups: [""], resources: [pods], verbs: [get, patch, delete], resourceNames: ["{{ $name }}-0", "{{ $name }}-1"]}
  # Workers on a lost node.
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ quote $name }}
  labels: {{- include "controller.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "controller.account" . | quote }}, namespace: {{ quote .Release.Namespace }}}
