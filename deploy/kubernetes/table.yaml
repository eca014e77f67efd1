# Workers share the partitions, and take over one another's.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: slotbus-table
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: table}
  template:
    metadata:
      labels: {app.kubernetes.io/component: table}
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: table}
      containers:
        - name: slotbus
          image: slotbus
          args: [table]
          resources:
            requests: {cpu: 250m, memory: 256Mi}
