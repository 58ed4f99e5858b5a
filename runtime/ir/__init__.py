"""The graph: its stored form, the values and builder that make one, and shape inference."""
