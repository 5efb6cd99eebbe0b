"""`sshlaunch.call` in a real Jupyter kernel."""

import os
import textwrap

import pytest
from jupyter_client.manager import start_new_kernel


@pytest.fixture
def run_cell(local):
    env = {**os.environ, **local.env, "IPYTHONDIR": str(local.folder / ".ipython")}
    manager, client = start_new_kernel(cwd=str(local.folder), env=env)

    def run(text, interrupt_at=None):
        """Return the cell's reply, and what it has printed."""
        shown = []

        def show(message):
            shown.append(message["content"].get("text", ""))
            if (
                interrupt_at
                and interrupt_at in shown[-1]
                and "".join(shown).count(interrupt_at) == 2
            ):
                manager.interrupt_kernel()

        reply = client.execute_interactive(textwrap.dedent(text), output_hook=show, timeout=120)
        return reply["content"], "".join(shown)

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_cells_call_fail_and_are_interrupted(local, run_cell):
    run_cell("""
        import os, time, sshlaunch
        def work(seconds):
            rank = int(os.environ["RANK"])
            print("hello from", rank)
            time.sleep(seconds)
            return SCALE // (rank + SCALE - 1)
        def call(seconds):
            return sshlaunch.call(work, seconds, local=2, per_rank=True)
    """)
    reply, shown = run_cell("SCALE = 2; print(call(0))")
    assert reply["status"] == "ok" and shown.endswith("[2, 1]\n"), shown
    assert "] hello from 0\n" in shown and "] hello from 1\n" in shown

    reply, shown = run_cell("SCALE = 1; call(0)")
    assert reply["ename"] == "RankError" and "rank 0 on local" in reply["evalue"]
    assert "return SCALE // (rank + SCALE - 1)" in reply["evalue"]

    reply, shown = run_cell("call(600)", interrupt_at="hello from")
    assert reply["ename"] == "KeyboardInterrupt" and "the job was stopped" in shown
    assert sorted(job["state"] for job in local.jobs().values()) == [
        "failed",
        "stopped",
        "succeeded",
    ]
    run_cell("os.chdir('/')")
    local.until_nothing_left()
