"""How the operator decides. Everything here is pure: no I/O, no clock, and no memory but `State`."""
