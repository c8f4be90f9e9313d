"""Compiles a decorated function, while it is called and updates its arguments as before."""
