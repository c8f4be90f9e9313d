"""Plumbing that knows nothing of the rest of the package: files, messages, tables and types."""
