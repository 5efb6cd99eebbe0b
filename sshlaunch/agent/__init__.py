"""All that runs on a node. Standard library of Python 3.8 only.

It travels through the SSH channel with `protocol`, and is imported from memory under another name,
so its imports are relative. Every node pays for each import at each launch: typing, dataclasses
and asyncio stay out, and modules that few jobs need are imported where they are used.
"""
