"""Starts the hook, then runs any other sitecustomize that this file hides.

Every Python that the job runs reads this file, even a very old one, so use only plain syntax.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
_path = [_entry for _entry in sys.path if os.path.abspath(_entry) != _here]
_afterwards = None
if sys.version_info >= (3, 8):  # noqa: UP036
    # A project may have its own signal.py or json.py, which the hook and the job must not mix up.
    # So the hook imports only from the standard library, and we then clear those from sys.modules.
    _library, _known = os.path.dirname(os.__file__), set(sys.modules)
    sys.path[:] = [_here, _library] + [_entry for _entry in _path if _entry.endswith("-dynload")]
    try:
        _warm = []  # with --warm: the warm server's folder, and the modules to preload
        if os.path.exists(_here + "/warm"):
            with open(_here + "/warm", "rb") as _file:
                _warm = os.fsdecode(_file.read()).split("\n")
        sys.path[:0] = _warm[:1]  # the warm server's copy of the hook is already compiled
        from sshlaunch_hook.hook import install as _hook  # type: ignore[import-not-found]

        _afterwards = _hook.install(_warm, _path)
    except Exception:
        pass
    for _name in set(sys.modules) - _known - set(sys.builtin_module_names):
        if not _name.startswith("sshlaunch_hook"):
            del sys.modules[_name]

sys.path[:] = _path
if _afterwards:
    _afterwards()
_this = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as _error:
    if getattr(_error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this)
