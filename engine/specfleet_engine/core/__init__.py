"""The engine's step, and how an engine is assembled. Start at `Engine.step`."""
