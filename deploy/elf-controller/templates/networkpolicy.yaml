{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ quote .Release.Name }}
  labels: {{- include "controller.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "controller.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 29600}]
      from:
        - podSelector:
            matchLabels: {elf-controller: {{ quote .Release.Name }}}
        - podSelector:  # for commands that run in the standby
            matchLabels: {{- include "controller.labels" . | nindent 14 }}
        {{- range .Values.networkPolicy.grpcFrom }}
        - {{ toJson . }}
        {{- end }}
    {{- with .Values.networkPolicy.httpFrom }}{{/* an empty list would let everyone in */}}
    - ports: [{port: 29601}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
