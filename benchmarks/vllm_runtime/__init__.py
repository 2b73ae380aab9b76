"""Our plugin in vLLM, against stock vLLM at each fixed setting."""
