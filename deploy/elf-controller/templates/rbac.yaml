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
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, patch, delete], resourceNames: [{{ quote $name }}]}
  # The jobs' state.
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, create, patch, delete]}
  # The leader's label, and Pods on a lost node. A namespace's admin could not grant `pods/status` in place of this.
  - {apiGroups: [""], resources: [pods], verbs: [get, list, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ quote $name }}
  labels: {{- include "controller.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "controller.account" . | quote }}, namespace: {{ quote .Release.Namespace }}}
