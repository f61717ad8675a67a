apiVersion: v1
kind: Service
metadata:
  name: splitfire-gateway
spec:
  selector: {app.kubernetes.io/name: splitfire, app.kubernetes.io/component: gateway}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 50051}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: splitfire-gateway
spec:
  replicas: 2
  minReadySeconds: 10 # time for load balancers to find a new pod before an old one goes
  progressDeadlineSeconds: 2700 # it is not ready until a decode worker has loaded
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: splitfire, app.kubernetes.io/component: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: splitfire, app.kubernetes.io/component: gateway}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 35
      enableServiceLinks: false # they would set variables that begin with SPLITFIRE_
      automountServiceAccountToken: false
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: splitfire, app.kubernetes.io/component: gateway}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: splitfire
          args: [gateway]
          envFrom:
            - configMapRef: {name: splitfire}
          env:
            - name: SPLITFIRE_CLUSTER_TOKEN
              valueFrom:
                secretKeyRef: {name: splitfire, key: cluster-token}
            - name: SPLITFIRE_API_KEY
              valueFrom:
                secretKeyRef: {name: splitfire, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: splitfire, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          # /health also fails for lack of a decode worker, which restarting the gateway would not mend.
          startupProbe: {httpGet: {path: /metrics, port: 8000}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 300}
          readinessProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {httpGet: {path: /metrics, port: 8000}, periodSeconds: 10, timeoutSeconds: 5}
          lifecycle:
            preStop: {sleep: {seconds: 5}} # requests still arrive until every node has dropped the endpoint
          resources:
            requests: {cpu: "1", memory: 1Gi, ephemeral-storage: 1Gi} # it downloads no weights
            limits: {memory: 1Gi}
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
  name: splitfire-gateway
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # or a pod that is never ready could block a node's drain
  selector:
    matchLabels: {app.kubernetes.io/name: splitfire, app.kubernetes.io/component: gateway}
