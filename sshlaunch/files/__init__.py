"""The two ends of `push` and `pull`. Either may be a node or the launcher.

A reader cuts files into batches, and a writer puts them together under hidden names. `server` runs
the reader or the writer on a node, with its own process and login, so that a copy delays no job.
"""
