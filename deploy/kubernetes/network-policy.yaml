# Together these close every other port of the pods. They need a network plugin that enforces policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: splitfire-inner
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: splitfire}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: splitfire}
      ports: [{port: 8101}, {port: 8102}, {port: 8103}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: splitfire-gateway
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: splitfire, app.kubernetes.io/component: gateway}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 50051}]
