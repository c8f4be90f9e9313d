"""GPT-2 in plain JAX, and what a plan does to it."""
