apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tensorsift
spec:
  serviceName: tensorsift
  replicas: 1 # Replicas share no tensors, so more than one must be --read-only.
  selector:
    matchLabels: {app.kubernetes.io/name: tensorsift}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tensorsift}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # Kubernetes would set TENSORSIFT_* variables, which the server reads.
      terminationGracePeriodSeconds: 30 # On SIGTERM, running calls get 20 s to finish.
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: tensorsift:cpu # Push the image to your registry, and name it here.
          args:
            - serve
            - --token-file=/run/secrets/tensorsift/tokens
            - --tls-cert=/run/secrets/tensorsift/cert.pem
            - --tls-key=/run/secrets/tensorsift/key.pem
            - --http-listen=0.0.0.0:8080
            - --http-host=tensorsift
            - --http-host=*.svc
            - --http-host=*.svc.cluster.local
            - --metrics-listen=0.0.0.0:9464
          env: # For the command line, as in `kubectl exec tensorsift-0 -- tensorsift ls --server localhost:50051`.
            - {name: TENSORSIFT_TLS_CA, value: /run/secrets/tensorsift/ca.pem}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: https, containerPort: 8080}
            - {name: metrics, containerPort: 9464}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi} # The server's memory budget is half of this limit.
          startupProbe: # Allows 15 minutes to load the tensors, and for a new kind of host to compile.
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            timeoutSeconds: 10
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/tensorsift}
            - {name: tmp, mountPath: /tmp}
            - {name: secrets, mountPath: /run/secrets/tensorsift, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: secrets, secret: {secretName: tensorsift, defaultMode: 288}} # 0440
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
