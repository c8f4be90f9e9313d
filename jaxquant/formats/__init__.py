"""Number formats as data, and the arrays stored in them."""
