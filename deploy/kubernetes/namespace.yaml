apiVersion: v1
kind: Namespace
metadata:
  name: slotbus
  labels:
    # For the reporter. The other pods meet the `restricted` standard.
    pod-security.kubernetes.io/enforce: privileged
