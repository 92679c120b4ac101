"""A scheduler's side of gputally: give a job its GPUs, follow the verdicts, and take the final report.

It needs the modules that stubs.sh generates, and an operator's rights. README.md shows its use.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import grpc
from google.protobuf.json_format import MessageToJson
from gputally.v1 import node_service_pb2 as api
from gputally.v1 import scheduling_pb2 as scheduling
from gputally.v1.event_pb2 import EVENT_KIND_VERDICT, Event
from gputally.v1.node_service_pb2_grpc import NodeServiceStub
from gputally.v1.verdict_pb2 import VerdictKind

TIMEOUT_SECONDS = 10
# The daemon has stopped or hangs, or this client has fallen behind. Catching up cures each.
PASSING = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.OUT_OF_RANGE,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
}


def connect(socket: Path) -> NodeServiceStub:
    options: list[tuple[str, str | int]] = [
        ("grpc.default_authority", "localhost"),  # The default, the socket's path, is not a valid one.
        ("grpc.max_reconnect_backoff_ms", 2000),
        ("grpc.max_receive_message_length", -1),
    ]
    return NodeServiceStub(grpc.insecure_channel(f"unix:{socket}", options))


def start(node: NodeServiceStub, job: str, uid: int, pid: int, gpus: int) -> str:
    """Registers the job with the best free GPUs, and gives the variable that selects them.

    Only the registration reserves them, so start one job at a time on a node.
    """
    picked = node.PickDevices(scheduling.PickDevicesRequest(count=gpus), timeout=TIMEOUT_SECONDS)
    devices = scheduling.DeviceNames(names=[device.id for device in picked.devices])
    request = scheduling.RegisterJobRequest(id=job, uid=uid, pid=pid, devices=devices, total_nodes=1)
    node.RegisterJob(request, timeout=TIMEOUT_SECONDS)
    return f"{picked.variable}={picked.value}"


def end(node: NodeServiceStub, job: str) -> str:
    """Frees the job's GPUs, and gives its final report as JSON."""
    return MessageToJson(node.EndJob(scheduling.EndJobRequest(id=job), timeout=TIMEOUT_SECONDS).job)


def events_after(node: NodeServiceStub, sequence: int) -> Iterator[Event]:
    """The events that were missed, and then each as it comes."""
    request = api.ListEventsRequest(after_sequence=sequence)
    while True:
        page = node.ListEvents(request, timeout=TIMEOUT_SECONDS)
        if page.history_problem:
            print(f"events may be missing: {page.history_problem}", file=sys.stderr)
        yield from page.events
        if not page.next_page_token:
            break
        request.page_token = page.next_page_token
    for message in node.Watch(api.WatchRequest(after_sequence=page.latest_sequence)):
        yield from message.snapshot.events


def watch(node: NodeServiceStub, cursor: Path) -> None:
    """Acts on every verdict, across restarts of the daemon and of this program.

    The cursor is saved after acting, so a crash in between repeats an event and loses none.
    """
    sequence = int(cursor.read_text()) if cursor.exists() else 0
    while True:
        try:
            for event in events_after(node, sequence):
                if event.kind == EVENT_KIND_VERDICT:
                    act_on(event)
                sequence = event.sequence
                draft = cursor.with_name(cursor.name + ".new")
                draft.write_text(str(sequence))
                draft.replace(cursor)
        except grpc.RpcError as error:
            if error.code() not in PASSING:
                raise
        time.sleep(1)


def act_on(event: Event) -> None:
    """Here a scheduler would warn the user, or end a job that is STALLED or IDLE."""
    is_known = event.verdict in VerdictKind.values()  # A later daemon may have more kinds.
    verdict = VerdictKind.Name(event.verdict).removeprefix("VERDICT_KIND_") if is_known else "UNKNOWN"
    # The reason can hold the job's own text, which JSON makes safe to print.
    line = {"sequence": event.sequence, "job": event.job_ids[0], "verdict": verdict, "reason": event.message}
    print(json.dumps(line), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--socket", type=Path, default="/run/gputally/api.sock")
    commands = parser.add_subparsers(dest="command", required=True)
    starting = commands.add_parser("start", help="pick GPUs for a job, and register it")
    starting.add_argument("job", help="the scheduler's name, a colon and the job's, such as mine:17")
    starting.add_argument("--uid", type=int, required=True, help="the job's owner")
    starting.add_argument("--pid", type=int, required=True, help="the process from which the job descends")
    starting.add_argument("--gpus", type=int, default=1)
    watching = commands.add_parser("watch", help="print each change of verdict as a line of JSON")
    watching.add_argument("--cursor", type=Path, required=True, help="the file that keeps its place")
    commands.add_parser("end", help="end a job, and print its report").add_argument("job")
    arguments = parser.parse_args()

    node = connect(arguments.socket)
    try:
        if arguments.command == "start":
            if arguments.gpus < 1:
                parser.error("--gpus must be at least 1")
            print(start(node, arguments.job, arguments.uid, arguments.pid, arguments.gpus))
        elif arguments.command == "watch":
            watch(node, arguments.cursor)
        else:
            print(end(node, arguments.job))
    except grpc.RpcError as error:
        sys.exit(f"{arguments.socket}: {error.code().name}: {error.details()}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
