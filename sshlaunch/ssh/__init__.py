"""Byte pipes to nodes."""

may_patch = False


def allow_patching() -> None:
    """Let the import of asyncssh patch this process. Only our own programs may call this."""
    global may_patch
    may_patch = True
