import pytest

from tests.unit.spec.helpers import hosts_in, job, refusal, spec, write

SECRET = "hunter2hunter2hunter2"


def read(content):
    return spec(env_file=write("vars.env", content)).environment.explicit


@pytest.mark.parametrize(
    "assignment",
    [
        "NCCL_DEBUG=INFO",
        "GLOO_SOCKET_IFNAME=eth0",
        "UCX_TLS=rc",
        "FI_PROVIDER=efa",
        "OFI_NCCL_PROTOCOL=RDMA",
        "NVSHMEM_DEBUG=INFO",
        "TORCH_HOME=/t",
        "PYTORCH_X=1",
        "CUDA_HOME=/c",
        "OMP_NUM_THREADS=4",
        "WANDB_PROJECT=my tokens",
        "PYTHONPATH=/a:/b",
        "MLFLOW_TRACKING_URI=http://ash:5000/a@b",
        "HF_TOKENIZERS_DIR=t",
        "HF_MAX_TOKENS=512",
        "HF_TOKENIZER=bert",
        "HF_TOKEN_PATH=/a/token",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN=1",
        "NCCL_IB_PKEY=0x8001",
    ],
)
def test_forwarded(assignment, monkeypatch):
    name, value = assignment.split("=")
    monkeypatch.setenv(name, value)
    monkeypatch.setenv("EDITOR", "vi")
    environment = spec().environment
    assert (environment.forwarded, environment.withheld) == ({name: value}, {})


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("HF_TOKEN", SECRET, "secret"),
        ("HF_TOKEN2", SECRET, "secret"),
        ("WANDB_API_KEY", SECRET, "secret"),
        ("MLFLOW_TRACKING_PASSWORD", "1234", "secret"),
        ("MLFLOW_TRACKING_URI", "postgresql://kim:pw@db/mlflow", "secret"),
        ("HF_ENDPOINT", "https://hub.example/?token=abc", "secret"),
        ("RANK", "3", "another job"),
        ("MASTER_ADDR", "ash", "another job"),
        ("CUDA_VISIBLE_DEVICES", "0", "this machine"),
        ("HIP_VISIBLE_DEVICES", "0", "this machine"),
        ("ZE_AFFINITY_MASK", "0", "this machine"),
    ],
)
def test_withheld_unless_named(name, value, reason, monkeypatch):
    monkeypatch.setenv(name, value)
    environment = spec().environment
    assert environment.forwarded == {}
    assert reason in environment.withheld[name]
    named = spec(env=[name]).environment
    assert (named.explicit, named.withheld) == ({name: value}, {})


@pytest.mark.parametrize(
    ("name", "text", "is_sent"),
    [
        ("deep/in/config.py", "get('BATCH')", True),
        ("conf/a.yaml", "size: ${oc.env:BATCH}", True),
        ("Makefile", "echo $(BATCH)", True),
        ("train.py", "BATCH_SIZE = MINI_BATCH = batch", False),
        ("notes.txt", "BATCH", False),
        ("env/lib/a.py", "BATCH", False),
        (".cache/a.py", "BATCH", False),
    ],
)
def test_a_variable_is_sent_if_the_project_mentions_it(name, text, is_sent, monkeypatch):
    monkeypatch.setenv("BATCH", "64")
    write("env/pyvenv.cfg", "")
    write(name, text)
    assert spec().environment.forwarded == ({"BATCH": "64"} if is_sent else {})
    for options in ({"setup": "echo $BATCH"}, {"shell": "echo $BATCH"}):
        assert spec(**options).environment.forwarded == {"BATCH": "64"}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "/x") for name in ("LD_LIBRARY_PATH", "JAVA_HOME", "HOME", "https_proxy")),
        *((name, "/x") for name in ("TEMP", "CONDA_PREFIX", "SSL_CERT_FILE", "KRB5CCNAME")),
        *((name, SECRET) for name in ("OPENAI_API_KEY", "SLACK_WEBHOOK", "GH_PAT")),
        *((name, SECRET) for name in ("SSHPASS", "DBPASS", "DB_PW", "WANDBKEY")),
        ("STORAGE", "AccountName=a;AccountKey=b"),
        ("ANYTHING", "ghp_" + "a" * 36),
    ],
)
def test_but_not_a_secret_or_a_description_of_this_machine(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    environment = spec(shell=f"echo ${name}").environment
    assert name not in {**environment.forwarded, **environment.unsent}


def test_precedence(monkeypatch):
    monkeypatch.setenv("NCCL_A", "own")
    files = [write("1.env", "NCCL_A=1\nB=1\nC=1"), write("2.env", "B=2\nC=2")]
    environment = spec(env_file=files, env=["C=x= '$y'\n", {"D": 4, "E": True}, "F="]).environment
    assert environment.explicit == {
        "NCCL_A": "1",
        "B": "2",
        "C": "x= '$y'\n",
        "D": "4",
        "E": "1",
        "F": "",
    }
    assert environment.forwarded == {}


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("A=^docker0,lo", "^docker0,lo"),
        ("  export A = two words  # note", "two words"),
        ("A=x#y=z", "x#y=z"),
        ("A= # note", ""),
        ('A={"lr": 1}', '{"lr": 1}'),
        ("A=it's $5", "it's $5"),
        ("A='$A \\n # x' # note", "$A \\n # x"),
        ('A="one\ntwo \\"2\\"\\n\\d"', 'one\ntwo "2"\n\\d'),
        ("A='it'\\''s'", "it's"),
        ("A=café\xa0x", "café\xa0x"),
        ("A", "own"),
    ],
)
def test_env_files(line, value, monkeypatch):
    monkeypatch.setenv("A", "own")
    text = f"# comment\n\n{line}\nB=1"
    for content in (text, text.replace("\n", "\r\n").encode("utf-16")):
        assert read(content) == {"A": value, "B": "1"}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"A: {SECRET}", "NAME=VALUE"),
        (SECRET, "no ="),
        (f'A="{SECRET}', "quotes"),
        (f"A=\u201c{SECRET}\u201d", "straight quotes"),
        (f"PATH=/{SECRET}:$PATH", "--setup"),
    ],
)
def test_env_file_mistakes_show_the_line_number_only(line, words):
    text = refusal(read, f"B='1\n2'\n{line}\n")
    assert text.startswith("vars.env:3: ")
    assert words in text
    assert SECRET not in text


def test_no_other_error_shows_a_value():
    errors = [
        refusal(spec, env=[f"1A={SECRET}"]),
        refusal(spec, env=[SECRET]),
        refusal(spec, env={"A": [SECRET]}),
        refusal(spec, env={"A": SECRET + "\0"}),
        refusal(spec, command=[f"A={SECRET}", "train.py"]),
        refusal(spec, hosts=f"kim:{SECRET}@ash"),
        refusal(hosts_in, f"HF_TOKEN={SECRET}"),
        refusal(hosts_in, f"ash password={SECRET}"),
        *(refusal(job, f"env:\n  A: {start}{SECRET}\n") for start in ("*", "!", "'", "@", "a: ")),
    ]
    assert [text for text in errors if SECRET in text] == []
    assert SECRET not in repr(spec(env={"A": SECRET}, hosts=[{"host": "a", "env": {"B": SECRET}}]))


def test_an_unset_name(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    assert (
        refusal(spec, env="HF_TOKNE") == "--env: HF_TOKNE is not set here | did you mean HF_TOKEN?"
    )


@pytest.mark.parametrize(
    "name", ["TEMP", "LANGUAGE", "MODULES", "CONDA_ENV", "TEXT_KEY", "EOS_TOKEN", "BYPASS"]
)
def test_a_setting_that_only_sounds_like_one_of_those_is_sent(name, monkeypatch):
    monkeypatch.setenv(name, "0.7")
    assert spec(shell=f"echo ${name}").environment.forwarded == {name: "0.7"}
