"""Trains a small byte-level transformer in low precision."""
