"""Host lists, in all their dialects."""
