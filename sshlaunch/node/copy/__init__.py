"""The node's end of every copy: --sync, `push`, `pull`, and the code for a spare."""
