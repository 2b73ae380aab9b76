"""The kernel interface and its three back ends: `cpu` (C), `cuda` (Triton) and `reference` (plain PyTorch)."""
