"""The code that runs on a node. It uses only the standard library of Python 3.8.

This package, `wire` and `files` are sent through the SSH channel and imported from memory under
another name, so their imports are relative. Each import slows every launch on every node. So
dataclasses and asyncio are not used, and typing and the handlers that few jobs need load late.
"""
