# Learns a better draft from its own traffic. Replies are kept in the claim, so treat that as user data.
# It needs a claim named drafts, ReadWriteMany if pods span nodes; docs/how-to/learn-a-draft.md has one.
apiVersion: specfleet.dev/v1alpha1
kind: SpeculativeDeployment
metadata:
  name: support
spec:
  target:
    model: HuggingFaceTB/SmolLM2-1.7B-Instruct
    maxModelLen: 4096
  draft:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    learning:
      store: {claimName: drafts}
  device: cpu
  resources:
    requests: {ephemeral-storage: 5Gi}
