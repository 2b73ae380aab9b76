"""The tuned CPU back end: a C library that runs a whole pass in one call."""
