"""upload.py REGISTRY NAME:TAG ARCHIVE puts an image of one layer into a test's own registry."""

import gzip
import hashlib
import json
import platform
import sys
from pathlib import Path
from urllib.request import Request, urlopen

registry, tagged, archive = sys.argv[1:]
name, tag = tagged.split(":")
KIND = "application/vnd.docker"


def send(method, url, data=b"", kind="application/octet-stream"):
    with urlopen(Request(url, data, {"Content-Type": kind}, method=method)) as reply:
        return reply.headers["Location"]


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def blob(kind, data):
    place = send("POST", f"http://{registry}/v2/{name}/blobs/uploads/")
    send("PUT", f"{place}&digest={digest(data)}", data)
    return {"mediaType": f"{KIND}.{kind}", "size": len(data), "digest": digest(data)}


layer = Path(archive).read_bytes()
config = {
    "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
    "os": "linux",
    "config": {"Env": ["PATH=/usr/bin"]},
    "rootfs": {"type": "layers", "diff_ids": [digest(layer)]},
}
manifest = {
    "schemaVersion": 2,
    "mediaType": f"{KIND}.distribution.manifest.v2+json",
    "config": blob("container.image.v1+json", json.dumps(config).encode()),
    "layers": [blob("image.rootfs.diff.tar.gzip", gzip.compress(layer, 1, mtime=0))],
}
url = f"http://{registry}/v2/{name}/manifests/{tag}"
send("PUT", url, json.dumps(manifest).encode(), manifest["mediaType"])
