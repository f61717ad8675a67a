apiVersion: v1
kind: Service
metadata:
  name: splitfire-prefill
spec:
  clusterIP: None # the name resolves to each ready pod
  selector: {app.kubernetes.io/name: splitfire, app.kubernetes.io/component: prefill}
  ports:
    - {name: grpc, port: 8101}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: splitfire-prefill
spec:
  replicas: 1
  minReadySeconds: 10 # time for the other services to find a new pod before an old one goes
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: splitfire, app.kubernetes.io/component: prefill}
  template:
    metadata:
      labels: {app.kubernetes.io/name: splitfire, app.kubernetes.io/component: prefill}
    spec:
      terminationGracePeriodSeconds: 30
      enableServiceLinks: false # they would set variables that begin with SPLITFIRE_
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: prefill
          image: splitfire
          args: [prefill]
          envFrom:
            - configMapRef: {name: splitfire}
          env:
            - name: SPLITFIRE_CLUSTER_TOKEN
              valueFrom:
                secretKeyRef: {name: splitfire, key: cluster-token}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: splitfire, key: hf-token, optional: true}
          ports:
            - {name: grpc, containerPort: 8101}
          startupProbe: {grpc: {port: 8101}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 900} # 30 minutes to load
          readinessProbe: {grpc: {port: 8101}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {grpc: {port: 8101}, periodSeconds: 5, timeoutSeconds: 3}
          resources:
            requests: {cpu: "4", memory: 5Gi}
            limits: {cpu: "4", memory: 5Gi} # the CPU limit sets the number of threads
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /cache, subPath: cache}
            - {name: scratch, mountPath: /tmp, subPath: tmp}
      volumes:
        - {name: scratch, emptyDir: {}}
