"""Programs that use jaxquant, each run from the repository root as `python -m examples.NAME`."""
