# Eight H100s in one pod for each replica. The draft is sharded over them too. The models are gated, so first:
#   kubectl create secret generic hub-token --from-literal=HF_TOKEN=...
apiVersion: specfleet.dev/v1alpha1
kind: SpeculativeDeployment
metadata:
  name: llama-70b
spec:
  target:
    model: meta-llama/Llama-3.1-70B-Instruct
    maxModelLen: 32768
    tensorParallel: 8
    # With four GPUs in each machine, a replica is two pods. See docs/how-to/several-gpus.md.
    # nodes: 2
  draft:
    model: meta-llama/Llama-3.1-8B-Instruct
  hubTokenSecret: hub-token
  # Without a ReadWriteMany claim, each pod downloads about 160 GB.
  # modelCache: {claimName: models}
  resources:
    requests: {cpu: 32, memory: 128Gi}
  podTemplate:
    spec:
      nodeSelector:
        nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3
