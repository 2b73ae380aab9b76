# One address for every deployment labelled team=support, with two tenants. Each needs its Secret:
#   kubectl create secret generic web-key --from-literal=SPECFLEET_API_KEY="$(openssl rand -hex 32)"
# Its pods serve plain HTTP, for ingress-nginx.yaml or gateway-api.yaml to end TLS. tls.yaml has them end it themselves.
apiVersion: specfleet.dev/v1alpha1
kind: SpeculativeEndpoint
metadata:
  name: llm
spec:
  selector:
    matchLabels: {team: support}
  tenants:
    - {name: web, apiKeySecret: web-key}
    - {name: batch, apiKeySecret: batch-key, priority: 10, tokensPerMinute: 200000}
