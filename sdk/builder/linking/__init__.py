"""The shared libraries that a built library needs: finding, bundling and reloading them."""
