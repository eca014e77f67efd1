apiVersion: apps/v1
kind: Deployment
metadata:
  name: each-target
spec:
  template:
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: slotbus
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
