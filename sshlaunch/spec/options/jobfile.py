"""Merge the flags over a job file, into one set of options that know where they came from."""

from __future__ import annotations

from collections.abc import Mapping

from sshlaunch.spec.files.textfile import read_text
from sshlaunch.spec.given import Given, suggest
from sshlaunch.spec.options.table import SUBMIT_OPTIONS

Options = dict[str, Given]


def _plain(key: str) -> str:
    """Python callers write `in_`, since `in` is a keyword."""
    return key.lstrip("-").lower().replace("-", "_").removesuffix("_")


OPTION_NAMES = tuple(option.key for option in SUBMIT_OPTIONS if option.key != "job")
_LABELS = {option.key: option.label for option in SUBMIT_OPTIONS if option.label}
_BY_KEY = {
    _plain(spelling): option
    for option in SUBMIT_OPTIONS
    for spelling in (option.key, option.label or option.key, *option.spellings)
}


def gather_options(flags: Mapping[str, object]) -> Options:
    """Return the options that were given, by their names in OPTION_NAMES."""
    labelled = {
        key: Given(value, _LABELS.get(key, "--" + key.replace("_", "-")))
        for key, value in flags.items()
        if not (isinstance(value, list | tuple) and not value and key != "hosts")
    }
    job = labelled.pop("job", None)
    options = _by_name(labelled)
    if job is None or job.value is None:
        return options
    replaced = {_BY_KEY[name].names for name in options} - {None}
    for name, stored in _read_job_file(job).items():
        if _BY_KEY[name].adds and name in options:
            options[name] = options[name].part([*stored.items(), *options[name].items()])
        elif _BY_KEY[name].names not in replaced:
            options.setdefault(name, stored)
    return options


def _read_job_file(source: Given) -> Options:
    from sshlaunch.spec.files.yamlfile import parse_yaml

    document = parse_yaml(read_text(source), source.path())
    if not document.is_mapping:
        raise document.error(
            "the job file is empty" if document.value is None else "this is not a job file",
            "write options as YAML keys, such as `hosts: gpu[01-04]` and `command: train.py`",
        )
    pairs = document.mapping()
    defaults = pairs.pop("defaults", None)
    options = _by_name(pairs)
    if defaults:
        if "hosts" not in options:
            raise defaults.error("there is no `hosts:` for it to apply to", "add one, or remove it")
        hosts = options["hosts"]
        options["hosts"] = hosts.part({"defaults": defaults, "hosts": hosts})
    return options


def _by_name(pairs: Mapping[str, Given]) -> Options:
    options: Options = {}
    for key, given in pairs.items():
        if _plain(key) not in _BY_KEY:
            known = [name.replace("_", "-") if "-" in key else name for name in OPTION_NAMES]
            raise given.unlabelled().error(
                f"unknown option {key!r}",
                suggest(key, known, "the keys are the long options of `sshlaunch run --help`"),
            )
        name = _BY_KEY[_plain(key)].key
        if name == "job":
            raise given.error("a job file cannot name another", "put all the options in one file")
        if given.value is None:
            continue
        if name in options:
            raise given.error(f"the same option as {options[name].label}", "keep one")
        options[name] = given
    return options
