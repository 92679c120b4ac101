#!/usr/bin/env python3
"""Makes an OCI image of a gputally binary and this system's C library. It needs no container engine.

Usage: image.py BINARY ARCHIVE
"""

import hashlib
import io
import json
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

REPOSITORY = "localhost/gputally"
# NVIDIA's management library needs these too.
FOR_THE_DRIVER = ["libdl.so.2", "libpthread.so.0", "librt.so.1"]
# Where NVIDIA's runtime and the chart put that library.
DRIVER_PATH = f"/usr/local/nvidia/lib64:/usr/lib64:/usr/lib/{platform.machine()}-linux-gnu"
LICENCES = ["/usr/share/doc/libc6/copyright", "/usr/share/doc/libgcc-s1/copyright"]
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def copy(source: Path, root: Path, place: str | Path) -> None:
    target = root / Path(place).relative_to("/")
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def add_libraries(root: Path, program: Path, beside_libc: list[str]) -> None:
    """Copies the loader and the libraries that a program needs, to the paths that they have here."""
    needed = [Path(path) for path in re.findall(r"(/\S+) \(0x", output("ldd", program))]
    libc = next(path for path in needed if path.name == "libc.so.6")
    for library in needed + [libc.with_name(name) for name in beside_libc]:
        copy(library, root, library)


def as_roots(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = entry.mtime = 0
    entry.uname = entry.gname = ""
    entry.mode = 0o755 if entry.mode & 0o100 else 0o644
    return entry


def write_image(root: Path, name: str, settings: dict[str, list[str]], archive: Path) -> None:
    """Packs a directory as an image of one layer, in OCI's layout and in that of `docker save`."""
    files: dict[str, bytes] = {}

    def blob(kind: str, content: bytes) -> dict[str, object]:
        digest = hashlib.sha256(content).hexdigest()
        files[f"blobs/sha256/{digest}"] = content
        return {
            "mediaType": f"application/vnd.oci.image.{kind}",
            "digest": f"sha256:{digest}",
            "size": len(content),
        }

    def encoded(value: object) -> bytes:
        return json.dumps(value).encode()

    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for entry in sorted(root.iterdir()):
            tar.add(entry, entry.name, filter=as_roots)
    layer = blob("layer.v1.tar", packed.getvalue())
    system = {"architecture": ARCHITECTURES[platform.machine()], "os": "linux"}
    rootfs = {"type": "layers", "diff_ids": [layer["digest"]]}
    config = blob("config.v1+json", encoded({**system, "config": settings, "rootfs": rootfs}))
    layer_file, config_file = files
    media_type = "application/vnd.oci.image.manifest.v1+json"
    manifest = blob(
        "manifest.v1+json",
        encoded({"schemaVersion": 2, "mediaType": media_type, "config": config, "layers": [layer]}),
    )
    names = {"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name.rpartition(":")[2]}
    files["index.json"] = encoded({"schemaVersion": 2, "manifests": [{**manifest, "annotations": names}]})
    files["oci-layout"] = encoded({"imageLayoutVersion": "1.0.0"})
    files["manifest.json"] = encoded([{"Config": config_file, "RepoTags": [name], "Layers": [layer_file]}])
    with tarfile.open(archive, "w") as tar:
        for path, content in files.items():
            member = tarfile.TarInfo(path)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def main(binary: Path, archive: Path) -> None:
    name = f"{REPOSITORY}:{output(binary, '--version').split()[1]}"
    with tempfile.TemporaryDirectory() as work:
        root, made = Path(work, "root"), Path(work, "made")
        output(binary, "package-files", made)
        shutil.copytree(made / "lib", root / "usr/lib/gputally", symlinks=True)
        copy(binary, root, "/usr/bin/gputally")
        output("strip", "--strip-debug", root / "usr/bin/gputally")
        add_libraries(root, binary, FOR_THE_DRIVER)
        for licence in filter(Path.exists, map(Path, LICENCES)):
            copy(licence, root, licence)
        for licence in Path(__file__).resolve().parent.parent.glob("LICENSE-*"):
            copy(licence, root, f"/usr/share/doc/gputally/{licence.name}")
        (root / "etc").mkdir()
        (root / "etc/passwd").write_text("root:x:0:0::/:/usr/bin/gputally\n")
        environment = ["PATH=/usr/bin", f"LD_LIBRARY_PATH={DRIVER_PATH}"]
        archive.parent.mkdir(parents=True, exist_ok=True)
        write_image(root, name, {"Entrypoint": ["gputally"], "Cmd": ["daemon"], "Env": environment}, archive)
    print(f"{archive} holds {name}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]))
