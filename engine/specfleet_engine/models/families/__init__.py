"""One file for each model family: how its config.json is read, what its weights are called, and its forward pass."""
