"""Records a Python function's calls of ops as a graph."""
