{{- define "job.labels" -}}
app.kubernetes.io/name: elf-job
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{/* A user's text as an argument or a variable's value, where a kubelet expands $(NAME) and turns $$ into $. */}}
{{- define "job.verbatim" -}}
{{ replace "$" "$$" . | toJson }}
{{- end }}

{{/* Empty for a Job from the chart's first version. Its Pod template and failure policy cannot change, so an upgrade
must leave them as they are. */}}
{{- define "job.heals" -}}
{{- $existing := lookup "batch/v1" "Job" .Release.Namespace .Release.Name }}
{{- if or (not $existing) (dig "metadata" "annotations" "elf-template" "" $existing) }}true{{ end }}
{{- end }}

{{- define "job.securityContext" -}}
{{- $security := deepCopy (.Values.securityContext | default dict) }}
{{- if (.Values.rdma).ipcLock }}
{{- $added := append (dig "capabilities" "add" list $security) "IPC_LOCK" | uniq }}
{{- $security = mergeOverwrite $security (dict "runAsUser" 0 "runAsNonRoot" false "capabilities" (dict "add" $added)) }}
{{- end }}
{{- toJson $security }}
{{- end }}

{{/* A kubelet makes a missing subPath as root, and most shared storage ignores fsGroup. So this makes it first. */}}
{{- define "job.folderMaker" -}}
name: checkpoint-folder
image: {{ quote .Values.image }}
command: [sh, -c]
args:
  - |
    if [ -n "$3" ]; then mkdir -p "$1" && chown "$3" "$1" && exit; else mkdir -p "$1" && [ -w "$1" ] && exit; fi
    echo "elf: user `id -u` cannot make or write the folder ${1##*/} of the claim $2." \
      "Let the workers' user write there, run as one who may, or set checkpointOwner" >&2
    exit 1
  - sh
  - /claim/{{ .Release.Name }}
  - {{ quote .Values.checkpointClaim }}
  - {{ .Values.checkpointOwner | default "" | quote }}
resources: {{ toJson .Values.resources }}
{{- if .Values.checkpointOwner }}
securityContext:
  runAsUser: 0
  runAsNonRoot: false
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL], add: [CHOWN, DAC_OVERRIDE]}
{{- else }}
securityContext: {{ include "job.securityContext" . }}
{{- end }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: checkpoints, mountPath: /claim}
{{- end }}

{{- define "job.podSpec" -}}
{{- $controller := .Values.controller -}}
restartPolicy: Never
terminationGracePeriodSeconds: {{ int .Values.gracePeriod }}
automountServiceAccountToken: false
# A Service named elf would otherwise add ELF_PORT and more to elf's own variables.
enableServiceLinks: false
# As process 1, a launcher that is still starting would never see its SIGTERM.
shareProcessNamespace: true
securityContext: {{ toJson .Values.podSecurityContext }}
containers:
  - name: worker
    image: {{ required "set image to one that has elf and your script" .Values.image | quote }}
    command: [elf, run]
    args:
      - --workers={{ int (.Values.gpusPerPod | default .Values.replicaSize | default 1) }}
      {{- with .Values.replicaSize }}
      {{- if mod $.Values.gpusPerPod . }}{{ fail "gpusPerPod must be a multiple of replicaSize" }}{{ end }}
      - --replica-size={{ int . }}
      {{- end }}
      - --max-restarts={{ int .Values.maxRestarts }}
      - --grace={{ int .Values.gracePeriod }}
      {{- with .Values.initialWorkers }}
      - --initial-workers={{ int . }}
      {{- end }}
      {{- if .Values.module }}
      - --module
      {{- end }}
      - "--"
      {{- range prepend .Values.args (required "set script to your training script" .Values.script) }}
      - {{ include "job.verbatim" . }}
      {{- end }}
    env:
      - {name: ELF_CONTROLLER, value: "{{ $controller.name }}:29600"}
      - {name: ELF_JOB, value: {{ quote .Release.Name }}}
      - name: ELF_NAME
        valueFrom:
          fieldRef: {fieldPath: metadata.name}
      - name: ELF_TOKEN
        valueFrom:
          secretKeyRef:
            name: {{ $controller.tokenSecret | default (print $controller.name "-token") | quote }}
            key: token
      {{- if $controller.tlsSecret }}
      - {name: ELF_TLS_CA, value: /etc/elf/ca.crt}
      {{- end }}
      {{- if include "job.heals" . }}
      - {name: ELF_JOB_FAILED_CODE, value: "3"}
      - {name: ELF_CONTROLLER_WAIT, value: "300"}  # or Pods that start during a takeover would count as failed
      {{- end }}
      {{- range $name, $value := .Values.env }}
      {{- if has $name (list "ELF_CONTROLLER" "ELF_CONTROLLER_WAIT" "ELF_JOB" "ELF_JOB_FAILED_CODE" "ELF_NAME" "ELF_TOKEN" "ELF_TLS_CA") }}
      {{- fail (print "env." $name " is the chart's to set") }}
      {{- end }}
      - {name: {{ quote $name }}, value: {{ include "job.verbatim" $value }}}
      {{- end }}
    envFrom: {{ toJson .Values.envFrom }}
    {{- $resources := deepCopy .Values.resources }}
    {{- with .Values.gpusPerPod }}
    {{- $resources = mergeOverwrite $resources (dict "limits" (dict "nvidia.com/gpu" .)) }}
    {{- end }}
    {{- with (.Values.rdma).devices }}
    {{- $resources = mergeOverwrite $resources (dict "limits" .) }}
    {{- end }}
    resources: {{ toJson $resources }}
    securityContext: {{ include "job.securityContext" . }}
    terminationMessagePolicy: FallbackToLogsOnError
    volumeMounts:
      - {name: shared-memory, mountPath: /dev/shm}
      {{- if .Values.checkpointClaim }}
      - {name: checkpoints, mountPath: /checkpoints, subPath: {{ quote .Release.Name }}}
      {{- end }}
      {{- if $controller.tlsSecret }}
      - {name: tls, mountPath: /etc/elf, readOnly: true}
      {{- end }}
      {{- range .Values.volumeMounts }}
      - {{ toJson . }}
      {{- end }}
volumes:
  - name: shared-memory
    emptyDir: {medium: Memory, sizeLimit: {{ quote .Values.sharedMemory }}}
  {{- with .Values.checkpointClaim }}
  - name: checkpoints
    persistentVolumeClaim: {claimName: {{ quote . }}}
  {{- end }}
  {{- with $controller.tlsSecret }}
  - name: tls
    secret:
      secretName: {{ quote . }}
      items: [{key: ca.crt, path: ca.crt}]
  {{- end }}
  {{- range .Values.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
