"""A front end's ports, and how its process stops."""
