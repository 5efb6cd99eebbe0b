def assert_healthy(job):
    assert job.status == 0, job
    assert "warning:" not in job.stderr and "hint:" not in job.stderr, job


def assert_names_check(job, check):
    assert f"--allow {check}\n" in job.stderr, job


def put(lab, hosts, files, folder="/tmp/proj"):
    """Write files into a folder that each of these hosts has for itself."""
    for host in hosts:
        lab.cluster.path(host, folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            path = lab.cluster.path(host, f"{folder}/{name}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)


def track(lab, host, folder="/tmp/proj"):
    for words in (["init", "-q"], ["add", "."]):
        lab.cluster.run(host, ["git", *words], cwd=folder, check=True)
