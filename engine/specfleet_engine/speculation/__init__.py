"""Draft trees, and what proposes and sizes them."""
