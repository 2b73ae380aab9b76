"""`specfleet gateway`: spreads requests over engine replicas, and moves them elsewhere when a replica goes."""
