# Required: where you pushed the image of deploy/controller.Dockerfile, with its tag.
image: ""

# Seconds of silence after which a worker counts as lost.
lease: 10
logFormat: text

# A Secret of yours with the key `token`. With none, the chart makes RELEASE-token and never changes it.
tokenSecret: ""
# A Secret with the keys tls.crt, tls.key and ca.crt. The certificate names the release.
tlsSecret: ""

# Each Pod's volume, from which the state file of a release that had no standby is imported.
# None of this can change after the install.
storage:
  # enabled: false  # by default, only where such a release was installed or Helm cannot see the namespace
  size: 1Gi
  className: ""  # the cluster's default

resources:
  requests: {cpu: 250m, memory: 256Mi}
  limits: {memory: 1Gi}

# Lets in the workers of the elf-job chart, and these NetworkPolicy peers.
networkPolicy:
  enabled: true
  grpcFrom: []
  httpFrom: []  # such as Prometheus

podSecurityContext:
  runAsNonRoot: true
  fsGroup: 1000
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

podAnnotations: {}
# More fields of the Pod's spec: nodeSelector, tolerations, priorityClassName, imagePullSecrets, ...
podSpec: {}
