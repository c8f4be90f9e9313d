"""Finding out what a plan does to a function's results."""
