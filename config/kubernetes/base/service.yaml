apiVersion: v1
kind: Service
metadata:
  name: llmproxy
spec:
  selector: {app.kubernetes.io/name: llmproxy}
  ports:
    - {name: http, port: 8080, targetPort: http}
