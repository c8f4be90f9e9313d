"""Follows quantized arrays through a traced function, so that their codes need not be decoded."""
