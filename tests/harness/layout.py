"""The rules of the layout that the import contracts cannot state. `make lint` runs this."""

import ast
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MOST_FILES = 20


def faults():
    for folder in sorted({path.parent for path in ROOT.glob("sshlaunch/**/*.py")}):
        if len(list(folder.glob("*.py"))) > MOST_FILES:
            yield f"{folder} has more than {MOST_FILES} files"
    for path in sorted([*ROOT.glob("tests/**/*.py"), *ROOT.glob("benchmarks/*.py")]):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("tests"):
                names = [*node.module.split("."), *(one.name for one in node.names)]
                if any(name.startswith("test_") for name in names):
                    yield f"{path} imports from a test file; move that code to tests/harness"


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or 0)
