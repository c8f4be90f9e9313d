"""The public functions beside the decorator: explicit products, trees of weights, and storage."""
