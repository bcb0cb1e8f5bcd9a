{{- $pod := include "controller.podSpec" . | fromYaml }}
{{- range $field := list "containers" "volumes" "securityContext" }}
{{- if hasKey $.Values.podSpec $field }}{{ fail (print "podSpec." $field " is the chart's to set") }}{{ end }}
{{- end }}
# One Pod leads, and the other stands by. The leader's Role can name them, since their names never change.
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
    spec: {{- mergeOverwrite $pod .Values.podSpec | toYaml | nindent 6 }}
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
