# Serves the endpoint of llm.yaml at https://llm.example.com/v1, through ingress-nginx. It needs the TLS Secret `llm-tls`.
# If the endpoint has a tlsSecret, add the annotation nginx.ingress.kubernetes.io/backend-protocol: HTTPS.
# ../expose/ingress-nginx.yaml says how to keep a reload of nginx from cutting replies.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: llm
  annotations:
    # For a reply that is not streamed, or that waits for a replica; the default is 60.
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-body-size: 32m  # the endpoint's own limit; the default is 1m
spec:
  ingressClassName: nginx
  tls:
    - {hosts: [llm.example.com], secretName: llm-tls}
  rules:
    - host: llm.example.com
      http:
        paths:
          - path: /v1
            pathType: Prefix
            backend:
              service: {name: llm-endpoint, port: {number: 8000}}
