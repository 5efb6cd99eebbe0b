"""What --sync leaves on the launcher."""

import subprocess
from pathlib import Path

import pytest

from sshlaunch.coordinator.prepare.filetree import scan
from tests.unit.spec.conftest import clean_launcher  # noqa: F401
from tests.unit.spec.helpers import write

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\n" + "A" * 70 + "\n-----END OPENSSH PRIVATE KEY-----\n"
TOKEN = "hf_" + "a" * 34


def git(*words):
    subprocess.run(["git", *words], check=True)


def sent(*variable_files):
    tree = scan(Path("project"), [Path("project", name) for name in variable_files])
    return set(tree.files) - {".sshlaunchignore", ".gitignore"}, [
        one.check for one in tree.objections
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("cluster.pem", KEY),
        ("keys/anything", KEY.replace("\n", "\r\n")),
        ("account.json", '{"private_key": "' + KEY.replace("\n", "\\n") + '"}'),
        ("token.txt", TOKEN + "\n"),
        (".netrc", "machine a password b"),
        (".aws/credentials", "x"),
        ("deep/.docker/config.json", "{}"),
    ],
)
def test_keys_and_credentials_stay_unless_they_are_named(name, content):
    write(f"project/{name}", content)
    assert sent() == (set(), [])
    write("project/.sshlaunchignore", "!keys/\n!deep/\n")
    assert sent() == (set(), [])
    write("project/.sshlaunchignore", f"!{name}\n")
    assert sent() == ({name}, [])


def test_naming_one_credential_does_not_send_its_neighbours():
    for name in ("config", "credentials"):
        write(f"project/.aws/{name}", "x")
    write("project/.sshlaunchignore", "!.aws/config\n")
    assert sent() == ({".aws/config"}, [])


def test_files_that_only_look_alike_are_sent():
    files = {
        "ca.pem": "-----BEGIN CERTIFICATE-----\n" + "A" * 70,
        "id_ed25519.pub": "ssh-ed25519 AAAA",
        "tokenizer.json": '{"eos_token": "</s>"}',
        ".env": "MAX_TOKENS=512\n# HF_TOKEN=later\nWANDB_API_KEY=\n",
        ".env.example": "HF_TOKEN=your-token",
        "train.env": "TEXT_KEY=content\nEOS_TOKEN='</s>'\n",
        "env.sh": 'export HF_TOKEN=$(cat ~/token)\nexport API_KEY="${MY_KEY}"\n',
        "env.py": "key = make_key()",
        "parse.sh": "grep -- '-----BEGIN PRIVATE KEY-----' $1",
    }
    for name, content in files.items():
        write(f"project/{name}", content)
    assert sent() == (set(files), [])


@pytest.mark.parametrize("name", [".env", "conf/prod.env", ".env.local", ".env-a", "env.sh"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_an_env_file_with_a_secret_needs_a_choice(name, encoding):
    write(f"project/{name}", "A=1\r\nexport DB_PASSWORD='hunter2' # mine\r\n".encode(encoding))
    assert sent() == ({name}, ["env-secret"])
    assert "hunter2" not in str(scan(Path("project")).objections)
    assert sent(name) == (set(), [])
    for line, files in ((name, set()), (f"!{name}", {name})):
        write("project/.sshlaunchignore", line)
        assert sent() == (files, [])
    write("project/.sshlaunchignore", "")
    git("-C", "project", "init", "-q")
    git("-C", "project", "add", name)
    assert sent() == ({name}, [])


def test_a_job_file_with_a_secret_stays():
    write("project/job.yaml", f"env:\n  HF_TOKEN: {TOKEN}\n")
    write("project/plain.yaml", "env:\n  HF_TOKEN:\n  A: 1\n")
    assert sent("job.yaml", "plain.yaml") == ({"plain.yaml"}, [])


@pytest.mark.parametrize("is_configured", [False, True])
def test_what_the_users_own_git_settings_ignore_stays(is_configured):
    write("home/mine" if is_configured else "home/.config/git/ignore", "notes.*\ndata/\n")
    if is_configured:
        write("home/.gitconfig", "[core]\nexcludesFile = ~/mine\n")
    for name in ("notes.txt", "notes.md", "data/big", "data/a/small", "train.py"):
        write(f"project/{name}", "")
    git("-C", "project", "init", "-q")
    assert sent() == ({"train.py"}, [])
    write("project/.sshlaunchignore", "!notes.md\n!data/a/small\n")
    assert sent() == ({"train.py", "notes.md", "data/a/small"}, [])


def test_a_repository_that_git_cannot_read_is_refused(monkeypatch):
    write("project/train.py", "")
    git("-C", "project", "init", "-q")
    git("-C", "project", "add", ".")
    monkeypatch.setenv("PATH", "/no/such/folder")
    assert set(sent()[1]) == {"no-git"}
