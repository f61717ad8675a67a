apiVersion: v1
kind: Service
metadata:
  name: splitfire-kvstore
spec:
  clusterIP: None # the name resolves to each ready pod
  selector: {app.kubernetes.io/name: splitfire, app.kubernetes.io/component: kvstore}
  ports:
    - {name: grpc, port: 8103}
---
apiVersion: apps/v1
kind: StatefulSet # so that ../kubernetes-disk can give each store a volume
metadata:
  name: splitfire-kvstore
spec:
  serviceName: splitfire-kvstore
  replicas: 2
  minReadySeconds: 40 # time for the other services to find a new pod before the next one goes
  selector:
    matchLabels: {app.kubernetes.io/name: splitfire, app.kubernetes.io/component: kvstore}
  template:
    metadata:
      labels: {app.kubernetes.io/name: splitfire, app.kubernetes.io/component: kvstore}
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
        - name: kvstore
          image: splitfire
          args: [kvstore]
          envFrom:
            - configMapRef: {name: splitfire}
          env:
            - name: SPLITFIRE_CLUSTER_TOKEN
              valueFrom:
                secretKeyRef: {name: splitfire, key: cluster-token}
          ports:
            - {name: grpc, containerPort: 8103}
          startupProbe: {grpc: {port: 8103}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 60}
          readinessProbe: {grpc: {port: 8103}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {grpc: {port: 8103}, periodSeconds: 5, timeoutSeconds: 3}
          resources:
            requests: {cpu: "1", memory: 2560Mi, ephemeral-storage: 256Mi}
            limits: {memory: 2560Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /cache, subPath: cache}
            - {name: scratch, mountPath: /tmp, subPath: tmp}
      volumes:
        - {name: scratch, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: splitfire-kvstore
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: splitfire, app.kubernetes.io/component: kvstore}
