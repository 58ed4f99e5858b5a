"""The built-in ops: ordinary plugins, a family to each `NAME.cc`, built when first used.

`catalog` reads what the sources declare, `families` builds and registers them, and `ol.ops` is
`namespace.ops`. A new op or family is found by its file alone, as are its references in
`NAME_ref.py` and its shape rules in `NAME_shape_rules.py`.
"""
