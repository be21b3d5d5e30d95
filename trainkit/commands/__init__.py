"""The command line, and one file for each command."""
