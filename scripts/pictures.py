"""Records the README's pictures from real runs of the demo. `make pictures` runs it.

Usage: pictures.py GPUTALLY DEMO DIRECTORY. Writes top.svg and report.html, with "node" for this host's name.
"""

import contextlib
import fcntl
import html
import itertools
import os
import pty
import select
import struct
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Iterator
from pathlib import Path

import pyte
from pyte.screens import Char

COLUMNS, ROWS = 104, 18
CELL_WIDTH, CELL_HEIGHT, MARGIN = 8.4, 18, 10
BACKGROUND, FOREGROUND = "#14171b", "#e7eaee"
# The terminal's first colours, as pyte names them.
COLOURS = {
    "cd0000": "#ff8a80",
    "00cd00": "#4fd1a5",
    "cdcd00": "#f0b34e",
    "0000ee": "#7aa2ff",
    "cd00cd": "#cc79a7",
    "00cdcd": "#56b4e9",
}
# Each block's height and opacity. Fonts leave gaps between them, so they are drawn.
BLOCKS = {glyph: ((place + 1) / 8, 1.0) for place, glyph in enumerate("▁▂▃▄▅▆▇█")} | {
    "▓": (1.0, 0.8),
    "▒": (1.0, 0.6),
    "░": (1.0, 0.45),
}
LAUNCH = ["mpirun.sh", "openmpi", "3", "./demo"]


@contextlib.contextmanager
def running(command: list[str], terminal: int | None = None) -> Iterator[None]:
    stream = subprocess.DEVNULL if terminal is None else terminal
    with subprocess.Popen(command, stdin=stream, stdout=stream) as process:
        try:
            yield
        finally:
            process.terminate()


def job(name: str, title: str, command: list[str]) -> contextlib.AbstractContextManager[None]:
    script = 'gputally register "$1" --user "$(id -u)" --pid $$ --nodes 1 --command "$2" && eval "$(gputally env)" && shift 2 && exec "$@"'
    return running(["sh", "-c", script, "sh", name, title, *command])


def style_of(cell: Char) -> tuple[str, bool, bool, str]:
    return COLOURS.get(cell.fg, FOREGROUND), cell.bold, cell.reverse, cell.data if cell.data in BLOCKS else ""


def shapes_of(screen: pyte.Screen, top: float) -> Iterator[str]:
    width, height = COLUMNS * CELL_WIDTH + 2 * MARGIN, ROWS * CELL_HEIGHT + 2 * MARGIN
    yield f'<rect y="{top}" width="{width:.0f}" height="{height}" rx="6" fill="{BACKGROUND}"/>'
    for row in range(ROWS):
        x, y = float(MARGIN), top + MARGIN + row * CELL_HEIGHT
        line = [screen.buffer[row][at] for at in range(COLUMNS)]
        if row == 0:
            line[1 : 1 + len(os.uname().nodename)] = [line[1]._replace(data=letter) for letter in "node"]
        for (colour, bold, reverse, block), cells in itertools.groupby(line, style_of):
            text = "".join(cell.data for cell in cells)
            length = len(text) * CELL_WIDTH
            if block or reverse:
                share, opacity = BLOCKS.get(block, (1.0, 0.2))
                place = f'x="{x:.1f}" y="{y + CELL_HEIGHT * (1 - share):.1f}" width="{length:.1f}" height="{CELL_HEIGHT * share:.1f}"'
                yield f'<rect {place} fill="{colour}" opacity="{opacity}" shape-rendering="crispEdges"/>'
            if not block and text.strip():
                style = f'fill="{colour}"' + (' font-weight="bold"' if bold else "")
                place = f'x="{x:.1f}" y="{y + 14}" textLength="{length:.1f}"'
                yield f'<text {place} {style} xml:space="preserve">{html.escape(text)}</text>'
            x += length


def record_top() -> str:
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
    screen = pyte.Screen(COLUMNS, ROWS)
    stream = pyte.ByteStream(screen)

    def watch(seconds: float) -> None:
        end = time.monotonic() + seconds
        while select.select([ours], [], [], 0.1)[0] or time.monotonic() < end:
            if select.select([ours], [], [], 0)[0]:
                stream.feed(os.read(ours, 1 << 16))

    pitch = ROWS * CELL_HEIGHT + 3 * MARGIN
    with contextlib.ExitStack() as stack:
        Path("config").write_text("verdicts = { window = 5, stall_after = 5 }")
        stack.enter_context(running(["gputally", "daemon", "--config", "config"]))
        time.sleep(1)
        stack.enter_context(running(["setsid", "--ctty", "gputally", "top", "-i", "0.5"], theirs))
        load = "gputally load --duty 20%"
        stack.enter_context(job("demo:1", load, [*load.split(), "--duration", "1h"]))
        watch(3)
        stack.enter_context(job("demo:2", "mpirun -n 3 ./demo 12 hang", [*LAUNCH, "12", "hang"]))
        watch(8)
        stack.enter_context(job("demo:3", "mpirun -n 3 ./demo", [*LAUNCH, "100000"]))
        watch(8)
        os.write(ours, b"j")
        watch(0.3)
        shapes = list(shapes_of(screen, 0))
        os.write(ours, b"j\r")
        watch(1)
        shapes += shapes_of(screen, pitch)
    size = f'viewBox="0 0 {COLUMNS * CELL_WIDTH + 2 * MARGIN:.0f} {2 * pitch - MARGIN}"'
    font = 'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="14"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', *shapes, "</svg>\n"])


def main() -> None:
    gputally, demo, directory = (Path(argument).resolve() for argument in sys.argv[1:])
    path = f"{gputally.parent}:{Path(__file__).resolve().parent}:{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ.pop("NO_COLOR", None)
        os.environ.update(PATH=path, GPUTALLY_RUNTIME_DIR=scratch, TERM="xterm-256color")
        Path("demo").symlink_to(demo)
        page = directory / "report.html"
        subprocess.run(["gputally", "run", "--html", page, "--", *LAUNCH], check=True)
        page.write_text(page.read_text().replace(f"on {os.uname().nodename}<", "on node<"))
        (directory / "top.svg").write_text(record_top())


if __name__ == "__main__":
    main()
