"""The exceptions that Oarlock raises, besides TypeError and ValueError for bad arguments."""


class Error(Exception):
    """The base of Oarlock's own exceptions."""

    __module__ = "oarlock"


class BuildError(Error):
    """A library could not be built or opened."""

    __module__ = "oarlock"


class SchemaError(Error):
    """A schema is malformed, or a function doesn't match it."""

    __module__ = "oarlock"


class KernelError(Error):
    """A kernel failed its call."""

    __module__ = "oarlock"
