"""Exact elementwise arithmetic that formats, schemes and kernels share."""
