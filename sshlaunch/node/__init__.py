"""The code that runs on a node. It uses only the standard library of Python 3.8.

This package and `protocol` are sent through the SSH channel and imported from memory under another
name, so their imports are relative. Each import slows every launch on every node. So typing,
dataclasses and asyncio are not used, and modules that few jobs need are imported late.
"""
