"""`specfleet gateway`: spreads requests over engine replicas, and resumes them elsewhere when a replica goes."""
