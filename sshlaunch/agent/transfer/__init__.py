"""The two ends of `push` and `pull`. Either may be a node or the launcher.

A reader cuts files into batches, and a writer puts them together under hidden names. `server` runs
one of them on a node, in a process and a login of its own, so that a copy delays no job.
"""
