{{- $pod := include "job.podSpec" . | fromYaml }}
{{- range $field := list "containers" "volumes" "securityContext" "restartPolicy" "terminationGracePeriodSeconds" }}
{{- if hasKey $.Values.podSpec $field }}{{ fail (print "podSpec." $field " is the chart's to set") }}{{ end }}
{{- end }}
{{- $pod = mergeOverwrite $pod (deepCopy .Values.podSpec) }}
{{- $heals := include "job.heals" . }}
{{- if $heals }}
{{- if .Values.checkpointClaim }}
{{- $_ := set $pod "initContainers" (prepend ($pod.initContainers | default list) (include "job.folderMaker" . | fromYaml)) }}
{{- end }}
{{- $tolerations := $pod.tolerations | default list }}
{{- range $taint := list "node.kubernetes.io/not-ready" "node.kubernetes.io/unreachable" }}
{{- /* The first that matches counts, so a user's own comes first. */}}
{{- /* `--reuse-values` brings no default for a newer value. */}}
{{- $seconds := int (ternary $.Values.lostNodeSeconds 30 (hasKey $.Values "lostNodeSeconds")) }}
{{- $tolerations = append $tolerations (dict "key" $taint "operator" "Exists" "effect" "NoExecute" "tolerationSeconds" $seconds) }}
{{- end }}
{{- $_ := set $pod "tolerations" $tolerations }}
{{- end }}
{{- $kueue := .Values.kueue | default dict }}
{{- if and $kueue.queue (lookup "batch/v1" "Job" .Release.Namespace .Release.Name) }}
{{- /* Kueue adds its flavor's to this list, which an upgrade must leave as it is. */}}
{{- $_ := set $pod "tolerations" (lookup "batch/v1" "Job" .Release.Namespace .Release.Name).spec.template.spec.tolerations }}
{{- end }}
{{- $labels := set (include "job.labels" . | fromYaml) "elf-controller" .Values.controller.name }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ quote .Release.Name }}
  labels: {{- include "job.labels" . | nindent 4 }}
    {{- with $kueue.queue }}
    kueue.x-k8s.io/queue-name: {{ quote . }}
    {{- end }}
  annotations:
    {{- if $heals }}
    elf-template: "2"
    {{- end }}
    {{- if and $kueue.queue (dig "elastic" true $kueue) }}
    kueue.x-k8s.io/elastic-job: "true"
    {{- end }}
spec:
  # `suspend` is left to Kueue's webhook. Set here, it would stop a running job at each upgrade.
  # With no `completions`, no Pod is made once one has exited with 0. `elf run` does so only if the job has finished.
  parallelism: {{ int .Values.pods }}
  backoffLimit: {{ int .Values.backoffLimit }}
  podFailurePolicy:
    rules:
      - action: Ignore  # drained, preempted or lost with its node
        onPodConditions: [{type: DisruptionTarget}]
      - action: Ignore  # left the job
        onExitCodes: {containerName: worker, operator: In, values: [75, 130, 143]}
      - action: FailJob  # a setting is wrong or the script is missing, as it would be in the next Pod
        onExitCodes: {containerName: worker, operator: In, values: [2]}
      {{- if $heals }}
      - action: FailJob  # elf has stopped the job for good
        onExitCodes: {containerName: worker, operator: In, values: [3]}
      {{- end }}
  template:
    metadata:
      labels: {{ merge $labels .Values.podLabels | toJson }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec: {{- toYaml $pod | nindent 6 }}
