"""`specfleet simulate`: runs the operator's policy on a modelled fleet, beside static policies under an HPA."""
