"""Runs an op and its reference on the inputs, and reduces a failure to its smallest form."""
