"""Verifies and times one candidate, in a child process."""
