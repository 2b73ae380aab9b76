# An endpoint that ends TLS itself, behind a load balancer that passes TCP through.
# It needs cert-manager with the ClusterIssuer `public`, and the Secret `web-key`; see llm.yaml.
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: llm
spec:
  secretName: llm-tls
  dnsNames: [llm.example.com]
  issuerRef: {kind: ClusterIssuer, name: public}
---
apiVersion: specfleet.dev/v1alpha1
kind: SpeculativeEndpoint
metadata:
  name: llm
spec:
  selector:
    matchLabels: {team: support}
  tenants:
    - {name: web, apiKeySecret: web-key}
  tlsSecret: llm-tls
  unrouteDelay: 60s  # a cloud's load balancer is slow to learn that a pod is stopping
---
apiVersion: v1
kind: Service
metadata:
  name: llm-public
spec:
  type: LoadBalancer
  selector: {specfleet.dev/endpoint: llm, app.kubernetes.io/component: endpoint}
  ports:
    - {name: https, port: 443, targetPort: 8000}
