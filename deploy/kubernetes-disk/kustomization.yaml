# kubectl apply -k deploy/kubernetes-disk: the same services, with the stores' disk tier on. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../kubernetes]
patches:
  - path: kvstore.yaml
