"""Tracks which rank this process is, and patches functions safely. Every interpreter loads this."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

OWNER = "_SSHLAUNCH_OWNER"  # PID:RANK


def quietly(action: Callable[..., object], *arguments: Any) -> None:
    """Call `action` and ignore its errors. The job must never fail because of the hook."""
    try:
        action(*arguments)
    except Exception:
        return


def surround(
    real: Any,
    before: Callable[..., object] | None = None,
    after: Callable[[Any], object] | None = None,
    unless: Callable[[], bool] = bool,
) -> Any:
    """Wrap a function. `before` gets its arguments, and `after` gets its result or None."""

    def watched(*arguments: Any, **options: Any) -> Any:
        if unless():
            return real(*arguments, **options)
        result = None
        if before:
            quietly(lambda: before(*arguments, **options))
        try:
            result = real(*arguments, **options)
            return result
        except BaseException as error:
            error.__traceback__ = (
                error.__traceback__ and error.__traceback__.tb_next
            )  # hide our frame from the traceback
            raise
        finally:
            if after:
                quietly(after, result)

    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(watched, attribute, getattr(real, attribute))
    vars(watched).update(vars(real), __wrapped__=real)
    return watched


def claim(rank: str) -> None:
    """Mark this process as the owner of RANK, because its children inherit the variable too."""
    os.environ[OWNER] = f"{os.getpid()}:{rank}"


def has_claimed() -> bool:
    """Return whether this process called `claim` before it exec'd a new interpreter."""
    return os.environ.get(OWNER, "").startswith(f"{os.getpid()}:")


def claimed_by_ancestor() -> str | None:
    """Return the rank that an ancestor has claimed, which is "" if that ancestor is not a rank."""
    owner, _, rank = os.environ.get(OWNER, "").partition(":")
    return rank if owner and owner != str(os.getpid()) else None
