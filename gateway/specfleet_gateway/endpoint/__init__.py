"""The process behind a SpeculativeEndpoint: one address for several deployments, with tenants and spillover."""
