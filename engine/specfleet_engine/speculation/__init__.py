"""Speculation: proposes trees of draft tokens, and chooses the nodes that are worth verifying."""
