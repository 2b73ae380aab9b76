# What `specfleet demo --runtime vllm` applies. Its limits are tight, so that two cores can reach each of them.
apiVersion: specfleet.dev/v1alpha1
kind: SpeculativeDeployment
metadata:
  name: demo
spec:
  runtime: vLLM
  vllm:
    args: [--enforce-eager]  # compiling takes minutes on a CPU
  target:
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    dtype: float32
    maxModelLen: 512
  draft:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
  device: cpu
  speculation:
    k: 1                 # too low, on purpose
    maxK: 8
    fallbackBelow: 0.75  # between the demo's code and its stories; the default is 0.25
  kvCache:
    size: 192Mi          # about 1,500 tokens of target and draft
  batching:
    maxSequences: 8
    maxTokens: 256
  resources:
    requests: {ephemeral-storage: 2Gi}
  autoscaling:
    minReplicas: 1
    maxReplicas: 2
    scaleDownDelay: 10s
