"""Host limits and the engine's counters."""
