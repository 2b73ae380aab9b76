# Serves the endpoint of llm.yaml at https://llm.example.com/v1, through the listener `https` of your Gateway `public`.
# If the endpoint has a tlsSecret, the Gateway also needs a BackendTLSPolicy for the Service.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: llm
spec:
  parentRefs: [{name: public, sectionName: https}]
  hostnames: [llm.example.com]
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs: [{name: llm-endpoint, port: 8000}]
      timeouts: {request: 0s}  # no limit; gateways built on Envoy allow 15 s for the whole reply by default
