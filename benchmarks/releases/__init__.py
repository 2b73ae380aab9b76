"""Compares engines in processes of their own, in alternating turns: two releases, or two modes of this one."""
