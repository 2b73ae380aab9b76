# One GPU for each replica. The models are gated, so first:
#   kubectl create secret generic hub-token --from-literal=HF_TOKEN=...
apiVersion: specfleet.dev/v1alpha1
kind: SpeculativeDeployment
metadata:
  name: llama
spec:
  target:
    model: meta-llama/Llama-3.1-8B-Instruct
    maxModelLen: 8192
  draft:
    model: meta-llama/Llama-3.2-1B-Instruct
  hubTokenSecret: hub-token
  # With a ReadWriteMany claim, the replicas download the models once. See docs/reference/pods.md.
  # modelCache: {claimName: models}
  resources:
    requests: {cpu: 4, memory: 32Gi}
  autoscaling:
    minReplicas: 1
    maxReplicas: 8
