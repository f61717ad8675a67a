# One decode worker across two pods. Only the leader has a gRPC port, and it joins the splitfire-decode Service.
# SIGTERM to either pod drains the worker. When any rank ends, all do, and their containers are restarted.
apiVersion: v1
kind: Service
metadata:
  name: splitfire-ranks
spec:
  clusterIP: None
  publishNotReadyAddresses: true # the ranks must meet before the leader can be ready
  selector: {app.kubernetes.io/name: splitfire, app.kubernetes.io/instance: multi-host}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: splitfire-leader
spec:
  serviceName: splitfire-ranks
  replicas: 1
  minReadySeconds: 60
  selector:
    matchLabels:
      app.kubernetes.io/name: splitfire
      app.kubernetes.io/component: decode
      app.kubernetes.io/instance: multi-host
  template:
    metadata:
      labels:
        app.kubernetes.io/name: splitfire
        app.kubernetes.io/component: decode
        app.kubernetes.io/instance: multi-host
    spec:
      terminationGracePeriodSeconds: 40
      enableServiceLinks: false # they would set variables that begin with SPLITFIRE_
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: ranks
          image: splitfire
          command: [tini, --, torchrun]
          args:
            - --nnodes=2
            - --nproc-per-node=1
            - --node-rank=$(NODE_RANK)
            - --master-addr=splitfire-leader-0.splitfire-ranks
            - --master-port=29500
            - --module
            - splitfire
            - decode
            - --pipeline-parallel-size=2
          envFrom:
            - configMapRef: {name: splitfire}
          env:
            - name: SPLITFIRE_CLUSTER_TOKEN
              valueFrom:
                secretKeyRef: {name: splitfire, key: cluster-token}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: splitfire, key: hf-token, optional: true}
            - name: NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
          ports:
            - {name: grpc, containerPort: 8102}
          # gRPC health also fails while gateways refuse the worker, which a restart would not mend.
          startupProbe:
            exec: {command: [python, -m, splitfire.cli.probe, --live, "8102"]}
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 360 # 30 minutes to load
          readinessProbe: {grpc: {port: 8102}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe:
            exec: {command: [python, -m, splitfire.cli.probe, --live, "8102"]}
            periodSeconds: 20
            timeoutSeconds: 10
          resources:
            requests: {cpu: "4", memory: 5Gi, ephemeral-storage: 8Gi} # twice the checkpoint, or more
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
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: splitfire-follower
spec:
  serviceName: splitfire-ranks
  replicas: 1 # --nnodes less one
  ordinals: {start: 1}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: splitfire
      app.kubernetes.io/component: follower
      app.kubernetes.io/instance: multi-host
  template:
    metadata:
      labels:
        app.kubernetes.io/name: splitfire
        app.kubernetes.io/component: follower
        app.kubernetes.io/instance: multi-host
    spec:
      terminationGracePeriodSeconds: 40
      enableServiceLinks: false # they would set variables that begin with SPLITFIRE_
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: ranks
          image: splitfire
          command: [tini, --, torchrun]
          args:
            - --nnodes=2
            - --nproc-per-node=1
            - --node-rank=$(NODE_RANK)
            - --master-addr=splitfire-leader-0.splitfire-ranks
            - --master-port=29500
            - --module
            - splitfire
            - decode
            - --pipeline-parallel-size=2
          envFrom:
            - configMapRef: {name: splitfire}
          env:
            - name: SPLITFIRE_CLUSTER_TOKEN
              valueFrom:
                secretKeyRef: {name: splitfire, key: cluster-token}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: splitfire, key: hf-token, optional: true}
            - name: NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
          resources:
            requests: {cpu: "4", memory: 5Gi, ephemeral-storage: 8Gi} # twice the checkpoint, or more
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
---
# Traffic between ranks is not authenticated, and takes any port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: splitfire-ranks
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: splitfire, app.kubernetes.io/instance: multi-host}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: splitfire, app.kubernetes.io/instance: multi-host}
