"""The `oarlock` command: argument parsing and printing, a file for each command."""
