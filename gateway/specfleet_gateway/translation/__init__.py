"""What the APIs share that are translations of chat completions."""
