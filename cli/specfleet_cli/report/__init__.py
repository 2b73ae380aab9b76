"""`specfleet report`: the `status.savings` of one resource, as text and as a page."""
