"""Runs a graph: the predictor, its cache of optimised graphs, and the way to the executor."""
