"""Gradients of traced functions. The layers and optimisers on top are in `nn`."""
