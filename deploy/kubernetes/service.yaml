apiVersion: v1
kind: Service
metadata:
  name: toolcell
  labels: { app.kubernetes.io/name: toolcell }
spec:
  selector: { app.kubernetes.io/name: toolcell }
  ports:
    - { name: http, port: 8080, targetPort: http }
