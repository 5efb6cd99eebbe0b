import json
import re
import signal

from tests.harness.cluster.processes import signal_all, wait_until

# Notes its start, and ends when the test makes a file for it.
GATED = "echo {0} >> started; chmod a+w started 2>&-; until test -e {0}.end; do sleep 0.05; done"


class User:
    """One person's commands. With a name, it is that Unix user on the head and on the nodes."""

    def __init__(self, lab, name=None):
        self.lab = lab
        self._as = {"user": name} if name else {}
        if name:
            lab.cluster.add_user(name)

    def call(self, *words, **options):
        return self.lab.call(*words, **self._as, **options)

    def start(self, *words, **options):
        return self.lab.start(*words, **self._as, **options)

    def submit(self, *words, **options):
        """The ids of the jobs."""
        return self.call("submit", *words, **options).stdout.split()

    def gated(self, name, *words):
        return self.submit("--name", name, *words, "-c", GATED.format(name))

    def jobs(self):
        listed = json.loads(self.call("ps", "--all", "--json").stdout)
        return {job["name"] or job["id"]: job for job in listed}


def started(lab):
    path = lab.folder / "started"
    return list(dict.fromkeys(path.read_text().split())) if path.exists() else []


def until_started(lab, *names):
    """These, in this order, and no others."""
    wait_until(lambda: len(started(lab)) >= len(names), f"the start of {names}", timeout=150)
    assert started(lab) == list(names)


def end(lab, *names):
    for name in names:
        (lab.folder / f"{name}.end").touch()


def sweep_id(submitted):
    return re.search(r"sweep (\w+): ", submitted.stderr)[1]


def daemons(lab):
    return lab.cluster.pids_named("head", "sshlaunch-queue")


def kill_daemon(lab):
    signal_all(daemons(lab), signal.SIGKILL)
    wait_until(lambda: not daemons(lab), "the daemon's end")


def until_all_is_over(lab):
    lab.until_nothing_left()
    wait_until(lambda: not daemons(lab), "the daemon's end")
    assert (
        lab.cluster.run(
            "head", ["sh", "-c", "cat /home/*/.local/state/sshlaunch/queue/*/daemon.log"]
        ).stdout
        == ""
    )


NOTE = 'echo "$SSHLAUNCH_JOB_NAME $SSHLAUNCH_STATE $SSHLAUNCH_EXIT_CODE $SSHLAUNCH_MESSAGE" >> ends'


def ends(lab, number):
    path = lab.folder / "ends"
    wait_until(lambda: path.exists() and path.read_text().count("\n") >= number, "--on-end")
    return sorted(path.read_text().splitlines())
