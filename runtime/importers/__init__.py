"""Readers of other frameworks' models. Each is a table of rules over one graph builder."""
