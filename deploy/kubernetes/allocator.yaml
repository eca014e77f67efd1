# One leads, and the other stands by.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: slotbus-allocator
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: allocator}
  template:
    metadata:
      labels: {app.kubernetes.io/component: allocator}
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: allocator}
      containers:
        - name: slotbus
          image: slotbus
          args: [allocator]
          resources:
            requests: {cpu: 500m, memory: 512Mi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: slotbus-allocator
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: allocator}
