"""Runs a function on sample data and measures its sites, for calibration and analysis."""
