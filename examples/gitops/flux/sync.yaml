# Flux installs the operator, waits for it, and then applies the model. Set the address of your copy of this repository.
apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata:
  name: specfleet
  namespace: flux-system
spec:
  interval: 5m
  url: https://git.example.com/platform/specfleet.git
  ref: {branch: main}
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: specfleet-operator
  namespace: flux-system
spec:
  interval: 10m
  sourceRef: {kind: GitRepository, name: specfleet}
  path: ./examples/gitops/flux/operator
  prune: true
  wait: true
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: chat
  namespace: flux-system
spec:
  dependsOn:
    - name: specfleet-operator  # its chart holds the CRD
  interval: 10m
  retryInterval: 1m
  sourceRef: {kind: GitRepository, name: specfleet}
  path: ./examples/gitops/kustomize/production
  prune: true
  wait: true
  timeout: 1h  # long enough to pull the image, check a new revision, run its canary and roll the pods
