"""Accuracy tools: per-site error reports, the mixed-precision search, and Ozaki's fallbacks."""
