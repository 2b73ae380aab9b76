"""Small helpers that the front ends, the router and the engine's server share."""
