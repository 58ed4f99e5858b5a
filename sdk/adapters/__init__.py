"""Ops inside other frameworks. Each adapter imports its framework, and nothing else here does."""
