"""Whether a kernel's results are right, and the words for how they are wrong."""
