"""Whether a kernel's results are right, and the messages that say how they are wrong."""
