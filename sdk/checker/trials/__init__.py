"""Puts inputs to an op and its reference, and reduces a failure to its smallest form."""
