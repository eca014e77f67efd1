# Offers each labelled machine to the pool, and confines the jobs that `slotbus run` starts on it.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: slotbus-reporter
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: reporter}
  updateStrategy:
    # No surge: one reporter at a time can lock a machine's state folder.
    rollingUpdate: {maxUnavailable: 10%, maxSurge: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/component: reporter}
    spec:
      nodeSelector: {slotbus/reporter: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      priorityClassName: system-node-critical
      # NVIDIA's runtime mounts the driver's library. Remove it where that is the default runtime.
      runtimeClassName: nvidia
      hostPID: true
      # With /etc/machine-id, it lets a new pod know its jobs even if the state folder is lost.
      hostname: slotbus-reporter
      containers:
        - name: slotbus
          image: slotbus
          # Jobs' cgroups lie outside the pod's, which is killed when the pod goes.
          args: [reporter, --cgroup-parent, /slotbus]
          env:
            - name: SLOTBUS_NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            # Not the image's, but root's default, where `slotbus run` on the host looks.
            - {name: SLOTBUS_STATE_DIR, value: ""}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          securityContext:
            # Kubernetes has no other way to ask for the host's cgroup namespace.
            privileged: true
            runAsUser: 0
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          volumeMounts:
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: state, mountPath: /var/lib/slotbus/reporters}
            - {name: users, mountPath: /etc/passwd, readOnly: true}
            - {name: machine-id, mountPath: /etc/machine-id, readOnly: true}
      volumes:
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: state
          hostPath: {path: /var/lib/slotbus/reporters, type: DirectoryOrCreate}
        - name: users
          hostPath: {path: /etc/passwd, type: File}
        - name: machine-id
          hostPath: {path: /etc/machine-id, type: File}
