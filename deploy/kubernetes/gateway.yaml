# More replicas work, but each has its own chart of booked against used.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: slotbus-gateway
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/component: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/component: gateway}
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: gateway}
      containers:
        - name: slotbus
          image: slotbus
          args: [gateway, --host, 0.0.0.0]
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          env:
            - name: SLOTBUS_TOKEN
              valueFrom:
                secretKeyRef: {name: slotbus-gateway, key: token}
          ports:
            - {name: http, containerPort: 8780}
---
apiVersion: v1
kind: Service
metadata:
  name: slotbus-gateway
spec:
  selector: {app.kubernetes.io/component: gateway}
  ports:
    - {name: http, port: 8780, targetPort: http}
