# kubectl apply -k deploy/kubernetes-gpu: the same services, with one GPU for each worker. See docs/gpu.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../kubernetes]
patches:
  - target: {kind: Deployment, name: splitfire-(prefill|decode)}
    path: worker.yaml
