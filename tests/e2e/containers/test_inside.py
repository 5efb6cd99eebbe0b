"""What a job finds in its container, with each runtime."""

import json
import os
import shlex
import shutil
import signal
from pathlib import Path

import pytest

from tests.e2e.containers import image
from tests.e2e.world.scripts import assert_silent
from tests.harness.pythons import hide_system_python, old_python
from tests.harness.terminal import Terminal

LOOK = """
    import getpass, json, os, resource, shutil, sys
    open("made" + os.environ["RANK"], "w")
    open(os.path.expanduser("~/cache"), "w")
    print(json.dumps({
        "python": sys.executable,
        "path": sys.path,
        "env": dict(os.environ),
        "user": getpass.getuser(),
        "folder": os.getcwd(),
        "host": os.uname().nodename,
        "shared_memory": shutil.disk_usage("/dev/shm").total,
        "memlock": resource.getrlimit(resource.RLIMIT_MEMLOCK)[0],
        "words": sys.argv[1:],
    }))
"""
WAIT = "echo ready; until [ -e go ]; do sleep 0.05; done"


def test_the_defaults(site):
    words = ["a b", "$HOME", "'", ""]
    leaks = {"PYTHONPATH": image.OUR_PACKAGES, "VIRTUAL_ENV": "/venv"}
    job = site.inside("--per-rank", site.write("look.py", LOOK), *words, env=leaks)
    assert_silent(job)
    assert f"node[1-2]: runs in {site.image}, with {site.runtime}" in job.stderr
    found = [json.loads(line) for line in job.lines]
    assert sorted(one["host"] for one in found) == ["node1", "node2"]
    limit = site.on("node1", "bash", "-c", "ulimit -Hl").strip()
    for one in found:
        assert one["python"].startswith(image.PREFIX)
        assert image.OUR_PACKAGES not in one["path"] and "VIRTUAL_ENV" not in one["env"]
        assert one["env"]["FROM_IMAGE"] == "yes"
        assert (one["user"], one["folder"]) == (site.user or "root", str(site.folder))
        assert one["words"] == words
        assert one["shared_memory"] > 1 << 30
        assert one["memlock"] == -1 or one["memlock"] >= int(limit) * 1024
    owner = int(site.on("node1", "id", "-u"))
    assert {(site.folder / f"made{rank}").stat().st_uid for rank in (0, 1)} == {owner}


def test_the_setup_runs_once_in_the_jobs_own_container(site):
    setup = "cat /etc/marker >> $HOSTNAME.setup; export FROM_SETUP=$FROM_IMAGE"
    job = site.inside("--setup", setup, "-c", "echo $FROM_SETUP; command -v python")
    assert sorted(job.lines) == [*[f"{image.PREFIX}/bin/python"] * 2, "yes", "yes"]
    assert (site.folder / "node1.setup").read_text() == "inside\n"
    job = site.inside("--setup", "echo broken; exit 3", "true", status=125)
    assert "--setup failed with status 3" in job.stderr and "broken" in job.stderr


def test_a_secret_reaches_the_job_and_no_command_line(site):
    secret = "hf_" + os.urandom(16).hex()
    text = f"echo $HF_TOKEN > got; {WAIT}"
    job = site.begin_inside("-x", "HF_TOKEN", "-c", text, env={"HF_TOKEN": secret})
    job.until("ready", 2)
    assert (site.folder / "got").read_text() == secret + "\n"
    assert not [one for one in site.leftovers() if secret in " ".join(one.argv)]
    for name in site.cluster.names if site.runtime != "apptainer" else ():
        (container,) = site.on(name, site.runtime, "ps", "--quiet").split()
        assert secret not in site.on(name, site.runtime, "inspect", container)
    (site.folder / "go").touch()
    job.finish(0)


def test_mounts(site):
    odd = '/opt/my, "data"'
    for name in site.cluster.names:
        site.as_root(name, 'mkdir -p -m 777 "$1" /opt/out; echo rows > "$1/set"', odd)
    text = f"cat {shlex.quote(odd)}/set; true > {shlex.quote(odd)}/no || echo kept > /out/model"
    assert_silent(job := site.inside(f"--mount={odd}:ro", "--mount=/opt/out:/out", "-c", text))
    assert job.lines == ["rows"] * 2
    assert site.on("node2", "cat", "/opt/out/model") == "kept\n"
    job = site.inside("--mount=/opt/typo", "true", status=125)
    assert "node[1-2]: --mount: /opt/typo does not exist" in job.stderr
    job = site.inside("true", "--output-dir=/opt/out/run1", status=125)
    assert "what is written there is lost\nhint: add --mount /opt/out, or " in job.stderr


def test_outputs_that_would_go_with_the_container_are_rescued(site):
    if site.runtime == "apptainer":
        pytest.skip("its file system is read-only")
    assert_silent(
        site.inside("-c", "mkdir /workspace/{.cache,empty}; echo x > /workspace/.cache/x")
    )
    save = "mkdir -p /workspace/out/1; echo $HOSTNAME > /workspace/out/1/model"
    assert "wrote /workspace/out/1/model in its container" in site.inside("-c", save).stderr
    site.begin_inside("-c", f"{save}; echo saved; sleep 600").until("saved", 2).send(
        signal.SIGINT
    ).finish(130)
    rescued = sorted(
        path.read_text() for path in site.folder.glob("rescued/*/workspace/out/1/model")
    )
    assert rescued == ["node1\n", "node1\n", "node2\n", "node2\n"]
    shutil.rmtree(site.folder / "rescued")
    site.write("rescued", "in the way")
    assert "--allow unsaved-files" in site.inside("-c", save, status=1).stderr
    assert_silent(site.inside("--allow", "unsaved-files", "-c", save))


def test_the_images_bash_env_is_read_for_a_python_script(site):
    if site.runtime == "apptainer":
        pytest.skip("its images have no ENV lines that a test can change")
    site.write("start.sh", "export LD_LIBRARY_PATH=/compat")
    for name in site.cluster.names:
        archive = image.pack(site.images / "tiny")
        site.load(name, archive, "localhost/shinit:1", f"ENV BASH_ENV={site.folder}/start.sh")
    site.write("job.py", "import os; print(os.environ['LD_LIBRARY_PATH'])")
    assert_silent(job := site.run("--image", "localhost/shinit:1", "--per-rank", "job.py"))
    assert job.lines == ["/compat"] * 2


def test_the_nodes_wiring_is_kept(site):
    site.as_root("node1", "printf 'NCCL_IB_HCA=mlx5_1\\nNCCL_NET=site' > /etc/nccl.conf")
    try:
        job = site.inside("-c", "echo $HOSTNAME $NCCL_IB_HCA $NCCL_NET")
    finally:
        site.as_root("node1", "rm /etc/nccl.conf")
    assert sorted(job.lines) == ["node1 mlx5_1", "node2"]


def test_a_node_whose_only_python_is_38(site):
    link, system = site.cluster.bin("node1") / "python3", os.path.realpath("/usr/bin/python3")
    link.symlink_to(old_python())
    hide_system_python(site, "node1")
    try:
        job = site.begin_inside("--setup", "true", "-c", WAIT).until("ready", 2)
        (init,) = site.cluster.pids_named("node1", "sshlaunch-init")
        assert "python3.8" in Path(f"/proc/{init}/cmdline").read_text()
        (site.folder / "go").touch()
        job.finish(0)
    finally:
        link.unlink()
        site.as_root("node1", 'umount --lazy "$1"', system)


def test_infiniband_devices_are_passed_in(site):
    site.as_root("node1", "mkdir /dev/infiniband; cp -a /dev/zero /dev/infiniband/uverbs0")
    try:
        job = site.inside("-c", "[ $HOSTNAME = node2 ] || ls /dev/infiniband < /dev/infiniband/*")
    finally:
        site.as_root("node1", "rm -r /dev/infiniband")
    assert job.lines == ["uverbs0"]


def test_a_synced_copy_is_the_folder_and_pull_brings_its_outputs(site):
    site.write("project/job.sh", "cat /etc/marker > $HOSTNAME.out; pwd")
    project = site.folder / "project"
    project.chmod(0o777)
    job = site.inside("--sync", "--name=synced", "job.sh", cwd=project)
    assert len(job.lines) == 2 and str(project) not in job.lines
    site.call("pull", "synced", cwd=project)
    assert (project / "node2.out").read_text() == "inside\n"


def test_in_a_job_means_in_its_image(site):
    site.inside("--name=first", "--mount=/etc/hosts:/their-hosts", "true")
    look = ["-c", "[ -e /etc/marker -a -e /their-hosts ] && echo inside || echo outside"]
    assert site.call("run", "--in", "first", *look).lines == ["inside"] * 2
    assert site.call("exec", "--in", "first", *look).stdout.count("inside") == 2
    assert site.call("run", "--in", "first", "--image=none", *look).lines == ["outside"] * 2


def test_the_queue(site):
    site.write("project/job.sh", "echo $(cat /etc/marker) $1 $node_rank > $node_rank.out")
    project = site.folder / "project"
    project.chmod(0o777)
    submit = ["submit", *site.hosts, "--image", site.image]
    first = site.call(*submit, "--sync", "job.sh", "trained", cwd=project).stdout.strip()
    second = site.call("submit", "--after", first, "--in", first, "-c", "cat /etc/marker *.out")
    site.call("wait", later := second.stdout.strip())
    on_each_node = ["inside", "inside trained 0", "inside trained 1"]
    assert sorted(site.call("logs", later).lines) == sorted(on_each_node * 2)
    assert "no torch" in site.call(*submit, site.write("job.py", ""), status=125).stderr


def test_an_earlier_job_may_make_what_a_queued_job_mounts(site):
    submit = ["submit", *site.hosts]
    prepare = "until [ -e go ]; do sleep 0.1; done; mkdir -p made; echo data > made/file"
    first = site.call(*submit, "-c", prepare).stdout.strip()
    inside = ["--image", site.image, "--mount", "made:/data", "cat", "/data/file"]
    assert "made does not exist" in site.call(*submit, *inside, status=125).stderr
    later = site.call(*submit, "--after", first, *inside).stdout.strip()
    site.write("go", "")
    site.call("wait", later)
    assert site.call("logs", later).lines == ["data"] * 2


def test_a_dry_run_shows_the_runtimes_command(site):
    site.write("job.py", "open('ran', 'w')")
    own = "--mount=type=bind,src=/etc/hosts,dst=/their-hosts"
    job = site.inside("--dry-run", f"--runtime-arg={own}", "--per-rank", "job.py")
    commands = [shlex.split(line) for line in job.stdout.splitlines() if "--mount=" in line]
    assert len(commands) == 2, job
    for words in commands:
        assert words[0].endswith(site.runtime)
        assert words.index(own) < words.index(site.image)
        assert f"--mount=type=bind,src={site.folder},dst={site.folder}" in words
    assert f"{image.PREFIX}/bin/python" in job.stdout
    assert not (site.folder / "ran").exists()


def test_what_the_image_or_the_runtime_lacks_is_refused(site):
    job = site.inside(site.write("job.py", ""), status=125)
    assert f"in the image, {image.PREFIX}/bin/python" in job.stderr and "no torch" in job.stderr
    job = site.inside("hostname", status=125)
    assert "not found in the container" in job.stderr and "--image none" in job.stderr
    site.as_root("node1", "mkdir -p /opt/code; touch /opt/code/job.sh")
    assert (
        "add --mount /opt/code" in site.inside("-i", "node1", "/opt/code/job.sh", status=125).stderr
    )
    job = site.inside("--runtime-arg=--no-such-flag", "true", status=125)
    assert f"{site.runtime} cannot start" in job.stderr and "--no-such-flag" in job.stderr


def test_an_image_needs_neither_python_nor_a_shell(site):
    bare = site.add_image(site.images / "bare")
    assert site.run("--image", bare, "cat", "/etc/marker").lines == ["inside"] * 2
    job = site.run("--image", bare, site.write("job.py", ""), status=125)
    assert f"found no Python in the image {bare}" in job.stderr


def test_warm_keeps_the_connections_and_says_that_it_runs_cold(site):
    site.inside("true")
    for _ in range(2):
        job = site.inside("--warm", "cat", "/etc/marker")
        assert job.lines == ["inside"] * 2 and job.stderr.count("runs cold") == 1
    site.call("warm", "--stop")


def test_a_breakpoint_gives_a_prompt(site):
    site.write("job.py", "import os\nif os.environ['RANK'] == '1':\n breakpoint()\n print('on')")
    with Terminal(site, "run", *site.hosts, "--image", site.image, "--per-rank", "job.py") as tty:
        tty.until("(Pdb)")
        tty.type("p open('/etc/marker').read()\n")
        tty.until("'inside\\n'")
        tty.type("continue\n")
        tty.finish(0)
    assert "] on" in tty.text
