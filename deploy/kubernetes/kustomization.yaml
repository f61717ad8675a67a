# kubectl apply -k deploy/kubernetes, once the image and the Secret exist. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - settings.yaml
  - gateway.yaml
  - prefill.yaml
  - decode.yaml
  - kvstore.yaml
  - network-policy.yaml
  # - multi-host.yaml
images:
  - {name: splitfire, newName: registry.example.com/splitfire, newTag: 0.1.0}
