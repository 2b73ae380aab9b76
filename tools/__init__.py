"""Tools for working on the checkout. They are not shipped."""
