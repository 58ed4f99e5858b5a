"""Reads a Paddle inference model as a graph."""
