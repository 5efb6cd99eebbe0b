"""The process that serves one attempt of one job, and its guardian."""
