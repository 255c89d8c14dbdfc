"""Metrics, scorers, decision thresholds and probability calibration."""
