"""The ground floor: the C ABI, schemas, the registry, dispatch and the thread pool.

The work is done by the Python-free C++ in `core/`; the modules here give it its Python face.
"""
