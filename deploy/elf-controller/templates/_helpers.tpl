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

{{/* Only to import the jobs of a release that had no standby: a volume holds a Pod up when its node is lost.
`helm template` sees no cluster, and must keep what may be there. */}}
{{- define "controller.hasVolume" -}}
{{- $namespace := .Release.Namespace }}
{{- if hasKey .Values.storage "enabled" }}
{{- if .Values.storage.enabled }}true{{ end }}
{{- else if $existing := lookup "apps/v1" "StatefulSet" $namespace .Release.Name }}
{{- if $existing.spec.volumeClaimTemplates }}true{{ end }}
{{- else if lookup "v1" "PersistentVolumeClaim" $namespace (print "state-" .Release.Name "-0") }}true
{{- else if not (lookup "v1" "ServiceAccount" $namespace "default") }}true
{{- end }}
{{- end }}

{{- define "controller.podSpec" -}}
{{- $hasVolume := include "controller.hasVolume" . -}}
serviceAccountName: {{ include "controller.account" . | quote }}
# The API server would fill in this older name, and a rollback would then leave it behind.
serviceAccount: {{ include "controller.account" . | quote }}
automountServiceAccountToken: true
# Unlike an anti-affinity, this lets both onto one node if there is no other.
topologySpreadConstraints:
  {{- range $key, $otherwise := dict "kubernetes.io/hostname" "DoNotSchedule" "topology.kubernetes.io/zone" "ScheduleAnyway" }}
  - topologyKey: {{ $key }}
    whenUnsatisfiable: {{ $otherwise }}
    maxSkew: 1
    nodeTaintsPolicy: Honor
    labelSelector:
      matchLabels: {{- include "controller.labels" $ | nindent 8 }}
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
      {{- if $hasVolume }}
      - --state=/state/elf.db
      {{- end }}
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
      {{- if $hasVolume }}
      - {name: state, mountPath: /state}
      {{- end }}
      {{- if .Values.tlsSecret }}
      - {name: tls, mountPath: /etc/elf, readOnly: true}
      {{- end }}
{{- with .Values.tlsSecret }}
volumes:
  - name: tls
    secret: {secretName: {{ quote . }}}
{{- end }}
{{- end }}
