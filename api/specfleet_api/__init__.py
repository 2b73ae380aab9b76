"""Contracts that the engine, the gateway and the operator share."""
