"""A load generator and its reports, for any OpenAI-compatible server."""
