"""`ol.to_torch`. Only `private.py` may name what PyTorch keeps private."""
