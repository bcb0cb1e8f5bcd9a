apiVersion: v1
kind: Service
metadata:
  name: {{ quote .Release.Name }}
  labels: {{- include "controller.labels" . | nindent 4 }}
spec:
  selector: {{- include "controller.labels" . | nindent 4 }}
    elf-leader: "true"  # the leader gives its own Pod this label, and takes it from the other
  ports:
    - {name: grpc, port: 29600, targetPort: grpc}
    - {name: http, port: 29601, targetPort: http}
