"""`make bench`: our server beside vLLM, llama.cpp and transformers."""
