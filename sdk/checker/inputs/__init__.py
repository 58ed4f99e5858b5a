"""Which inputs a check tries: sizes, attributes and values."""
