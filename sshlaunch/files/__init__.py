"""Files, for the launcher and the nodes alike. Standard library of Python 3.8 only.

Every copy has the same two ends: a reader cuts files into batches, and a writer puts them together
under hidden names. Either may be on a node or on the launcher.
"""
