"""Sizes a resource for vLLM, whose models the bundled engine need not know."""
