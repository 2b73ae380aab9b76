# Four engines share a draft that runs on a smaller GPU. See docs/how-to/choose-a-draft.md.
# The models are gated, so first:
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
    pool:
      replicas: 1
      podTemplate:
        spec:
          nodeSelector: {nvidia.com/gpu.product: NVIDIA-L40S}
  hubTokenSecret: hub-token
  replicas: 4
