"""The table of options, and the rules of those that need more than a row."""
