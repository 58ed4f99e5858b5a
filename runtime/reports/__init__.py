"""What a user can be shown of a graph and its runs."""
