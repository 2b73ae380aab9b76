"""A guided run of the whole product on a local cluster."""
