{{- define "controller.labels" -}}
app.kubernetes.io/name: elf-controller
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{- define "controller.tokenSecret" -}}
{{ .Values.tokenSecret | default (print .Release.Name "-token") }}
{{- end }}

{{- define "controller.probe" -}}
httpGet: {port: probe, path: /}
timeoutSeconds: 5
{{- end }}

{{- define "controller.account" -}}
{{ .Values.podSpec.serviceAccountName | default .Release.Name }}
{{- end }}

{{- define "controller.podSpec" -}}
serviceAccountName: {{ include "controller.account" . | quote }}
automountServiceAccountToken: true
affinity:
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        podAffinityTerm:
          topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels: {{- include "controller.labels" . | nindent 14 }}
tolerations:
  {{- range list "not-ready" "unreachable" }}
  - {key: node.kubernetes.io/{{ . }}, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
  {{- end }}
# A Service named elf would otherwise add ELF_PORT and more to elf's own variables.
enableServiceLinks: false
securityContext: {{ toJson .Values.podSecurityContext }}
containers:
  - name: controller
    image: {{ required "set image to where you pushed the controller's image" .Values.image | quote }}
    command: [elf, controller]
    args:
      - --listen=0.0.0.0:29600
      - --http=0.0.0.0:29601
      - --pod=$(POD_NAME)
      - --pod-account=/var/run/secrets/kubernetes.io/serviceaccount
      - --pod-probe=0.0.0.0:29602
      - --state=/state/elf.db  # only to import the jobs of a release that had no standby
      - --lease={{ .Values.lease }}
      - --log-format={{ .Values.logFormat }}
      {{- if .Values.tlsSecret }}
      - --tls-cert=/etc/elf/tls.crt
      - --tls-key=/etc/elf/tls.key
      {{- end }}
    env:
      - name: ELF_TOKEN
        valueFrom:
          secretKeyRef: {name: {{ include "controller.tokenSecret" . | quote }}, key: token}
      - name: POD_NAME
        valueFrom:
          fieldRef: {fieldPath: metadata.name}
      # For `kubectl exec ... elf status`, whichever Pod leads.
      - {name: ELF_CONTROLLER, value: "{{ .Release.Name }}:29600"}
      {{- if .Values.tlsSecret }}
      - {name: ELF_TLS_CA, value: /etc/elf/ca.crt}
      {{- end }}
    ports:
      - {name: grpc, containerPort: 29600}
      - {name: http, containerPort: 29601}
      - {name: probe, containerPort: 29602}
    # Workers cannot reach a restarted controller until this has passed, so it runs often.
    startupProbe:
      {{- include "controller.probe" . | nindent 6 }}
      periodSeconds: 1
      failureThreshold: 120
    readinessProbe:
      {{- include "controller.probe" . | nindent 6 }}
      periodSeconds: 2
    livenessProbe:
      {{- include "controller.probe" . | nindent 6 }}
      failureThreshold: 6
    resources: {{ toJson .Values.resources }}
    securityContext: {{ toJson .Values.securityContext }}
    volumeMounts:
      - {name: state, mountPath: /state}
      {{- if .Values.tlsSecret }}
      - {name: tls, mountPath: /etc/elf, readOnly: true}
      {{- end }}
{{- with .Values.tlsSecret }}
volumes:
  - name: tls
    secret: {secretName: {{ quote . }}}
{{- end }}
{{- end }}
