"""The commands speak of jobs and hosts in the user's own words."""


def test_stop_names_a_job_as_the_user_did(local):
    job = local.detach("--name", "big", "sleep", 600)
    assert "job big: the job was stopped" in local.call("stop", "big").stderr
    assert "job big had already ended" in local.call("stop", "big").stderr
    assert f"job {job} had already ended" in local.call("stop", job).stderr


def test_refused_connections_show_their_addresses_in_one_line(local):
    local.write("config", "".join(f"Host gpu{n}\n HostName 127.0.0.{n}\n" for n in (2, 3)))
    words = ["-w", "gpu[2-3]", "--ssh-config", "config", "--ssh-port", 1]
    refused = local.call("run", *words, "true", status=255).stderr
    assert "gpu[2-3]: connection refused at 127.0.0.[2-3] port 1\n" in refused
    assert "lost: " in local.call("top", "--json", *words, status=255).stderr
