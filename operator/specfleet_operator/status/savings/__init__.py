"""Keeps `status.savings`. Start at `account.py`. No I/O."""
