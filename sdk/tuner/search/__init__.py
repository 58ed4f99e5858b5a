"""Finds the fastest candidate within a budget, from noisy timings."""
