"""Makes the images of the tests' pods. Usage: images.py DIRECTORY DYNAMIC STATIC LIBRARY BUSYBOX"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "scripts"))
from image import add_libraries, copy, write_image

directory, dynamic, static, library, busybox = map(Path, sys.argv[1:])


def write(name, files, libraries=None, environment=()):
    with tempfile.TemporaryDirectory() as root:
        for place, source in files.items():
            copy(source, Path(root), place)
        if libraries is not None:
            add_libraries(Path(root), dynamic, libraries)
        settings = {"Entrypoint": ["/program"], "Env": ["PATH=/", *environment]}
        write_image(Path(root), f"localhost/{name}:1", settings, directory / f"{name}.tar")


write("static", {"/program": static})
write("libc", {"/program": dynamic, "/own.so": library}, [], ["LD_PRELOAD=/own.so"])
write("shell", {"/sh": busybox}, ["libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1", "libutil.so.1"])
