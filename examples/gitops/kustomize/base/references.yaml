# Tells Kustomize which fields name a Secret, so that they follow namePrefix and secretGenerator's suffixes.
nameReference:
  - kind: Secret
    fieldSpecs:
      - {kind: SpeculativeDeployment, path: spec/hubTokenSecret}
      - {kind: SpeculativeDeployment, path: spec/apiKeySecret}
      - {kind: SpeculativeEndpoint, path: spec/tenants/apiKeySecret}
      - {kind: SpeculativeEndpoint, path: spec/spillover/apiKeySecret}
      - {kind: SpeculativeEndpoint, path: spec/tlsSecret}
