"""Wheels that a test makes, and a package index on a cluster's head that serves them."""

import hashlib
import io
import subprocess
import sys
import tarfile
import zipfile

from tests.harness.cluster.processes import wait_until
from tests.harness.launcher import ROOT

PORT = 8080
SERVER = """
import base64, http.server, os, sys
class Handler(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        with open("../requests", "a") as log:
            print(self.client_address[0], self.path, self.headers["Range"], file=log)
        login = "Basic " + base64.b64encode(sys.argv[3].encode()).decode()
        if sys.argv[3] and self.headers["Authorization"] != login:
            return self.send_error(401)
        return super().send_head()
    def log_message(self, *_):
        pass
server = http.server.ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Handler)
server.handle_error = lambda *_: None
open("../requests", "a").close()
server.serve_forever()
"""


def wheel_of(name, version, needs=(), tag="py3-none-any", files=None):
    """Its module has VERSION, and its command prints that."""
    info = f"{name}-{version}.dist-info"
    head = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {
        f"{name}.py": f"VERSION = '{version}'\ndef main(): print('{name}', VERSION)\n",
        f"{info}/METADATA": head + "".join(f"Requires-Dist: {one}\n" for one in needs),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name}-tool = {name}:main\n",
        **(files or {}),
    }
    files[f"{info}/RECORD"] = "".join(f"{one},,\n" for one in [*files, f"{info}/RECORD"])
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path, text in files.items():
            archive.writestr(zipfile.ZipInfo(path), text)
    return content.getvalue()


class Index:
    def __init__(self, cluster, *, is_private=False, login=""):
        """One that `is_private` is on the head's loopback, so the nodes have no route to it."""
        self._top = cluster.path("head", "/var/tmp/index")
        self.folder = self._top / "simple"
        self.folder.mkdir(parents=True)
        address = "127.0.0.1" if is_private else cluster.address("head")
        self.url = f"http://{login and login + '@'}{address}:{PORT}"
        self.env = {"UV_DEFAULT_INDEX": self.url}
        words = [sys.executable, "-c", SERVER, address, str(PORT), login]
        cluster.popen("head", words, cwd="/var/tmp/index/simple")
        wait_until((self._top / "requests").exists, "the index")

    def downloads(self):
        """Who has fetched which whole file."""
        rows = (line.split() for line in (self._top / "requests").read_text().splitlines())
        return [(who, path) for who, path, part in rows if path[-1] != "/" and part == "None"]

    def add(self, file_name, content):
        folder = self.folder / file_name.split("-")[0].lower().replace("_", "-")
        folder.mkdir(exist_ok=True)
        (folder / file_name).write_bytes(content)
        link = f"{file_name.replace('+', '%2B')}#sha256={hashlib.sha256(content).hexdigest()}"
        with (folder / "index.html").open("a") as page:
            page.write(f'<a href="{link}">{file_name}</a>\n')
        return folder / file_name

    def add_wheel(self, name, version, needs=(), tag="py3-none-any", files=None):
        return self.add(f"{name}-{version}-{tag}.whl", wheel_of(name, version, needs, tag, files))

    def add_source(self, name, version, tag):
        """A source package whose build gives a wheel of this tag."""
        wheel = self.add_wheel(name, version, tag=tag)
        built = wheel.read_bytes()
        wheel.unlink()
        (wheel.parent / "index.html").unlink()
        build = f"def build_wheel(to, *_, **__): return shutil.copy(N := '{wheel.name}', to) and N"
        files = {
            "PKG-INFO": f"Metadata-Version: 2.2\nName: {name}\nVersion: {version}\n".encode(),
            "pyproject.toml": b"[build-system]\nrequires=[]\nbuild-backend='b'\nbackend-path=['.']",
            "b.py": f"import shutil\n{build}".encode(),
            wheel.name: built,
        }
        content = io.BytesIO()
        with tarfile.open(fileobj=content, mode="w:gz") as archive:
            for path, data in files.items():
                entry = tarfile.TarInfo(f"{name}-{version}/{path}")
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
        self.add(f"{name}-{version}.tar.gz", content.getvalue())

    def add_torch(self):
        """Real wheels of torch and numpy, which pip fetches once."""
        kept = ROOT / ".venv-wheels"
        if not (kept / "ready").exists():
            words = ["-m", "pip", "download", "-q", "-d", kept, "torch==2.13.0", "numpy"]
            subprocess.run([sys.executable, *words], check=True)
            (kept / "ready").touch()
        for wheel in kept.glob("*.whl"):
            self.add(wheel.name, wheel.read_bytes())
