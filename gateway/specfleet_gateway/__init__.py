"""The OpenAI and gRPC front end, over any `Generator`."""
