"""Checks the hook's table of patches against an installed package."""

from sshlaunch.hook.patches import TABLE

IMPORT_ALL = """
    import importlib, sys
    for name in sys.argv[1:]:
        importlib.import_module(name)
    waiting = sys.modules["sshlaunch_hook.hook.patches"].waiting
    print(*sorted(waiting & set(sys.argv[1:])), "applied")
"""


def assert_rows_apply(local, packages, *options):
    modules = {row[0] for row in TABLE if row[0].partition(".")[0] in packages}
    local.hosts = ["--local", "1", "--per-rank", *options]
    job = local.run(local.write("job.py", IMPORT_ALL), *modules)
    assert (job.lines, "cannot patch" in job.stderr) == (["applied"], False), job
