"""One reader for each format of quantised checkpoint."""
