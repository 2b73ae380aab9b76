"""The request checks of vLLM's chat, completion, tokenisation and model tests, restated for a tiny random model.

Each test case stands for one of vLLM's, and runs on an engine and through a gateway. The manual's page on moving from
vLLM says where they differ.
"""
