"""The table of options is all that the command line, job files and the model need."""

from dataclasses import fields

import pytest

from sshlaunch.cli.runwords import read_run_words
from sshlaunch.spec.build import build_spec
from sshlaunch.spec.model import JobSpec, SshOptions
from sshlaunch.spec.options.table import RUN_OPTIONS, SSH_OPTIONS, SUBMIT_OPTIONS
from tests.unit.spec.helpers import job


def test_each_field_of_the_model_has_one_option():
    def filled_by(options):
        return sorted(option.field or option.key for option in options if option.read)

    from_several = {"command", "hosts", "origin", "local", "environment", "ssh", "warnings"}
    from_several |= {"keeps_order", "in_job", "awaits_place", "queued", "has_unsent_input"}
    from_several |= {"continues", "deps_may_build", "deps_name", "import_paths", "function"}
    assert filled_by(SSH_OPTIONS) == sorted(field.name for field in fields(SshOptions))
    assert filled_by(set(SUBMIT_OPTIONS) - set(SSH_OPTIONS)) == sorted(
        {field.name for field in fields(JobSpec)} - from_several
    )


def test_no_two_options_share_a_flag():
    flags = [flag for option in SUBMIT_OPTIONS for flag in option.flags + option.spellings]
    assert len(flags) == len(set(flags))


@pytest.mark.parametrize(
    ("option", "spelling"),
    [(option, spelling) for option in RUN_OPTIONS for spelling in option.spellings],
    ids=lambda value: getattr(value, "key", value),
)
def test_another_spelling_works_as_a_flag_and_as_a_key(option, spelling):
    value, hosts = ("ash", {}) if option.key == "hosts" else ("2", {"hosts": "ash,birch"})
    rest = {"command": ["train.py"], **hosts}
    expected = build_spec({option.key: value, **rest})
    assert build_spec({**read_run_words([spelling, value]), **rest}) == expected
    assert job(f"{spelling[2:]}: {value}", **rest) == expected
