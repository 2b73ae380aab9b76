# A target from a bucket and a draft from a registry, under a name that outlives both paths.
# It needs the Secret model-store and a claim named models; docs/how-to/private-weights.md makes the Secret.
apiVersion: specfleet.dev/v1alpha1
kind: SpeculativeDeployment
metadata:
  name: support
spec:
  target:
    model: s3://models/chat-8b-v7
    servedName: chat-large
    maxModelLen: 8192
  draft:
    model: oci://registry.example.com/ml/chat-1b:v3
  storageSecret: model-store
  modelCache: {claimName: models}
