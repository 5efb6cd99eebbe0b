"""A hint for a job that fails for want of something that we kept on the launcher."""

from __future__ import annotations

import os
import re

from sshlaunch.spec.checks import how_to_allow
from sshlaunch.spec.model import JobSpec

# What a program says when it lacks a variable, but does not name it.
_SYMPTOMS = {
    "HF_TOKEN|HUGGING_FACE_HUB_TOKEN": r"GatedRepoError|gated repo|401 (Client Error|Unauthorized)"
    r"|RepositoryNotFoundError|LocalTokenNotFoundError|is not a valid model identifier",
    "WANDB_API_KEY": r"api_key not configured|No API key configured|wandb login",
    "AWS_.*": r"NoCredentialsError|Unable to locate credentials",
    "LD_LIBRARY_PATH": r"cannot open shared object file|undefined symbol|version `GLIBC\w*_",
    "SSL_CERT_.*|.*_CA_BUNDLE": r"CERTIFICATE_VERIFY_FAILED|SSL certificate problem",
    "(?i:https?_proxy)": r"Max retries exceeded|Network is unreachable|Could not resolve host",
}


def hint_for_withheld(text: str, spec: JobSpec) -> str | None:
    """`text` is the end of what the failed process printed."""
    if spec.has_unsent_input and "Bad file descriptor" in text:
        fix = f"send it to one rank with --stdin 0, or {how_to_allow('unsent-input')}"
        return f"the job's stdin does not get your input: {fix}"
    missing = re.search(r"No module named '(\w+)'", text)
    own_files = spec.function.files if spec.function and not spec.sync else ()
    if missing and any(missing[1] in name.removesuffix(".py").split("/") for name in own_files):
        return f"{missing[1]} is a module of your project: send it with sync=True"
    if missing and spec.deps:
        file = os.path.basename(spec.deps)
        return (
            f"if {missing[1]} is a package, add it to {file}, or choose its extra with --deps-arg"
        )
    symptoms = [names for names, pattern in _SYMPTOMS.items() if re.search(pattern, text)]
    wanted = [
        name
        for name in spec.environment.private
        if any(re.fullmatch(names, name) for names in symptoms) or re.search(rf"\b{name}\b", text)
    ]
    if not wanted:
        return None
    flags = " ".join(f"-x {name}" for name in wanted)
    return f"the job did not get your {', '.join(wanted)}. If it needs that, add {flags}"
