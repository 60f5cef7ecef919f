apiVersion: v1
kind: Service
metadata:
  name: tensorsift
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: tensorsift}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: https, port: 8080, targetPort: https}
    - {name: metrics, port: 9464, targetPort: metrics}
