"""The commands of `python -m jaxquant`."""
