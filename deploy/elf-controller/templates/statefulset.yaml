{{- $pod := include "controller.podSpec" . | fromYaml }}
{{- range $field := list "containers" "volumes" "securityContext" }}
{{- if hasKey $.Values.podSpec $field }}{{ fail (print "podSpec." $field " is the chart's to set") }}{{ end }}
{{- end }}
{{- $pod = mergeOverwrite $pod (deepCopy .Values.podSpec) }}
{{- /* The first that matches counts, so a user's own comes first. */}}
{{- range list "node.kubernetes.io/not-ready" "node.kubernetes.io/unreachable" }}
{{- $toleration := dict "key" . "operator" "Exists" "effect" "NoExecute" "tolerationSeconds" 30 }}
{{- $_ := set $pod "tolerations" (append ($pod.tolerations | default list) $toleration) }}
{{- end }}
# One Pod leads, and the other stands by.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ quote .Release.Name }}
  labels: {{- include "controller.labels" . | nindent 4 }}
spec:
  replicas: 2
  serviceName: {{ quote .Release.Name }}
  podManagementPolicy: Parallel  # or an upgrade could not replace a Pod that never got ready
  selector:
    matchLabels: {{- include "controller.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "controller.labels" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec: {{- toYaml $pod | nindent 6 }}
  {{- if include "controller.hasVolume" . }}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: {{ quote .Values.storage.size }}}
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- end }}
