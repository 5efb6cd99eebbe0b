import pytest

from sshlaunch.spec.build import build_hosts
from sshlaunch.spec.model import Host
from tests.unit.spec.helpers import ROOT, hosts_in, refusal, spec, write


def logins(text):
    return [f"{host.user or ''}@{host.host}:{host.port or ''}" for host in hosts_in(text)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[gpu]\nash", ["@ash:"]),
        ("; ours\nash\n[4090] # new\nbirch:2222 ; old", ["@ash:", "@birch:2222"]),
        ("a ansible_host=192.0.2.1 ansible_user='kim' note=\"a # b\"", ["kim@192.0.2.1:"]),
        ("[g]\na ansible_ssh_host=b ansible_ssh_port=23 port=80 user=www", ["@b:23"]),
        ("[g]\nn[08:10:2]\nr[a:b]x[:0]", ["@n08:", "@n10:", "@rax0:", "@rbx0:"]),
        ("[g]\n2001:db8::7\n[2001:db8::8]:2222", ["@2001:db8::7:", "@2001:db8::8:2222"]),
        ("[a]\nash ansible_port=23\n[b]\nash ansible_user=kim", ["kim@ash:23"]),
        (
            "[g]\na ansible_host=h\nb ansible_host=h\nc ansible_host=h ansible_port=23",
            ["@h:", "@h:23"],
        ),
        ("[all:vars]\nansible_user = 'kim'\n[g]\na\nb ansible_user=lee", ["kim@a:", "lee@b:"]),
        ("[a]\nh\n[z:children]\na\n[a:vars]\nansible_user=a\n[z:vars]\nansible_user=z", ["a@h:"]),
        ("[b]\nh\n[a]\nh\n[b:vars]\nansible_user=b\n[a:vars]\nansible_user=a", ["b@h:"]),
        (
            "[a]\nh\n[b]\nh\n[b:vars]\nansible_user=b\n"
            "[a:vars]\nansible_user=a\nansible_group_priority=2",
            ["a@h:"],
        ),
        ("[a]\nash ansible_port=23\n[b]\nash:2222", ["@ash:23"]),
        ("[g]\nme ansible_connection=local", ["@localhost:"]),
    ],
)
def test_logins_are_those_that_ansible_would_use(text, expected):
    assert logins(text) == expected


@pytest.mark.parametrize(
    "text", ["[ash]", "[ash]\n# only\n", "hosts:\n  [ash]", "ash # ansible_x=1"]
)
def test_other_lists_are_no_inventories(text):
    assert hosts_in(text) == [Host("ash")]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("[g:var]", "did you mean vars?"),
        ("[gpus:vars]", "did you mean gpu?"),
        ("[all:children]\nnone", "no group 'none'"),
        ("[gpu:children]\ngpu", "their own children"),
        ("[two words]", "expected a [group]"),
        ("n[01:4]", "not a valid range"),
        ("n[1-4]", "gpu[01:04]"),
        ("n[1:999999999]", "more than 10,000"),
        ("birch:8", "slots=8"),
        ("birch ansible_password hunter2", "NAME=VALUE"),
        ("birch ansible_password='hunter2", "quote"),
        ("kim:hunter2@birch", "ansible_user"),
        ("birch ansible_user='{{ me }}'", "templates"),
        ("birch ansible_host=-oProxyCommand", "not an address"),
        ("birch ansible_host=ash slots=2", "listed twice"),
    ],
)
def test_mistakes(line, words):
    text = refusal(hosts_in, f"[gpu]\nash\n{line}\n")
    assert text.startswith("hostfile:")
    assert words in text
    assert "hunter2" not in text


def test_groups_and_aliases_choose_hosts():
    def chosen(**filters):
        hosts = build_hosts({"hostfile": ROOT / "hostfiles/ansible.ini", **filters})
        return [(host.host, host.gpus) for host in hosts]

    assert chosen(include="gpu", exclude="big") == [("gpu01", None), ("gpu02", None)]
    assert chosen(include="big:0,2") == [("192.0.2.9", (0, 2))]


def test_settings_that_may_lead_elsewhere_are_refused():
    line = "[g]\nash ansible_ssh_pass=hunter2 ansible_ssh_common_args='{}'\n"
    built = spec(hosts=None, hostfile=write("hosts", line.format("-o StrictHostKeyChecking=no")))
    assert built.warnings == () and "hunter2" not in repr(built)
    write("host_vars/ash.yml", "ansible_port: 2222\n")
    said = refusal(spec, hosts=None, hostfile=write("hosts", line.format("-J bastion")))
    assert "inventory's ansible_ssh_common_args, host_vars/," in said
