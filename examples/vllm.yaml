# Stock vLLM on GPUs of 40 GB or more, with its speculation tuned while it serves. The models are gated, so first:
#   kubectl create secret generic hub-token --from-literal=HF_TOKEN=...
apiVersion: specfleet.dev/v1alpha1
kind: SpeculativeDeployment
metadata:
  name: chat
spec:
  runtime: vLLM
  vllm:
    args: [--enable-auto-tool-choice, --tool-call-parser=llama3_json]
  target:
    model: meta-llama/Llama-3.1-8B-Instruct
    maxModelLen: 16384
  draft:
    # Or an EAGLE-3 or DFlash draft, or the target itself if it has MTP layers.
    model: meta-llama/Llama-3.2-1B-Instruct
  hubTokenSecret: hub-token
  speculation:
    maxK: 8  # vLLM sizes its buffers for this K, so a change replaces the pods
  autoscaling:
    minReplicas: 2
    maxReplicas: 8
  gateway: {}
  resources:
    # Each pod downloads both models, 18.6 GB, and caches what vLLM compiles.
    requests: {cpu: 4, memory: 16Gi, ephemeral-storage: 22Gi}
