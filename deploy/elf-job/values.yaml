# Required: an image with `elf` on its PATH, and the training script in it.
image: ""
script: ""
# Whether the script is a module, as for python -m.
module: false
# Strings, so quote numbers. Both reach the script as written: $(NAME) is not expanded.
args: []
env: {}
# Secrets and ConfigMaps to take variables from, as in a container's envFrom.
envFrom: []

pods: 2
# Each Pod runs one worker a GPU. With 0, it runs one on the CPU.
gpusPerPod: 1
# For a model that FSDP shards: how many of a Pod's workers make a replica. With no GPUs, each Pod runs one replica.
replicaSize: null
# How many workers the first step waits for. By default, those of one Pod.
initialWorkers: null
# Each Pod's CPUs and memory. Shared memory counts as memory.
resources: {}
sharedMemory: 2Gi

# InfiniBand or RoCE between Pods.
rdma:
  # What each Pod takes from the cluster's RDMA device plugin, such as {rdma/ib: 1}.
  devices: {}
  # For nodes that limit locked memory: adds IPC_LOCK, and runs as root, since other users do not get a capability.
  ipcLock: false

# A ReadWriteMany PersistentVolumeClaim. Its folder of the release's name is mounted at /checkpoints.
checkpointClaim: ""
# For a claim that only root may write: the UID:GID to give that folder to. It needs the baseline Pod Security Standard.
checkpointOwner: ""
volumes: []
volumeMounts: []

# Seconds from SIGTERM to SIGKILL. It must cover the Trainer's leave_timeout, 25 by default, and then a checkpoint.
gracePeriod: 60
# How often a crashed worker or replica is restarted inside its Pod, before the Pod fails.
maxRestarts: 3
# How many failed Pods are replaced, over the Job's life. Those that left or were evicted do not count.
backoffLimit: 10
# How long a node may be unreachable or not ready before its Pods are deleted. They are replaced a gracePeriod later.
lostNodeSeconds: 30

kueue:
  # The LocalQueue to wait in.
  queue: ""
  # Lets the number of Pods change while it runs. It needs Kueue's feature gate ElasticJobsViaWorkloadSlices.
  elastic: true

controller:
  # The elf-controller release, in the same namespace.
  name: elf
  # As in that release's values. Of the TLS Secret, workers get ca.crt only.
  tokenSecret: ""
  tlsSecret: ""

# Lets only this job's Pods connect to its workers.
networkPolicy:
  enabled: true

podSecurityContext:
  runAsNonRoot: true
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}

podLabels: {}
podAnnotations: {}
# More fields of the Pod's spec: nodeSelector, tolerations, serviceAccountName, imagePullSecrets, ...
podSpec: {}
