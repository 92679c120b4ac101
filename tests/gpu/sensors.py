"""The step that compares a card's detailed readings with nvidia-smi's. It changes no setting of the card."""

import contextlib
import os
import statistics
import subprocess
import time
from pathlib import Path

from bench import expect, output, wait_for

OK = "READING_STATUS_OK"

# Our reading: nvidia-smi's field, our units to one of its own, and the tolerance in its units.
QUERIED = {
    "powerLimitWatts": ("enforced.power.limit", 1, 1),
    "smClockHertz": ("clocks.sm", 1e6, 150),
    "memoryClockHertz": ("clocks.mem", 1e6, 50),
    "eccCorrectedErrors": ("ecc.errors.corrected.volatile.total", 1, 0),
    "eccUncorrectedErrors": ("ecc.errors.uncorrected.volatile.total", 1, 0),
    "utilization": ("utilization.gpu", 0.01, 10),
}
GPM = {"smActivity": 2, "smOccupancy": 3, "tensorActivity": 5, "memoryActivity": 10}
THROTTLES = {
    "IDLE": 0x1,
    "CLOCK_SETTING": 0x102,
    "POWER_CAP": 0x4,
    "HARDWARE_SLOWDOWN": 0x8,
    "SYNC_BOOST": 0x10,
    "THERMAL": 0x20,
    "HARDWARE_THERMAL": 0x40,
    "POWER_BRAKE": 0x80,
    "OTHER": ~0x1FF,
}


def shown(*command):
    """Prints a command and all that it says, and gives its output."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    print(f"$ {' '.join(map(str, command))}\n{done.stdout}{done.stderr}", end="", flush=True)
    return done.stdout if done.returncode == 0 else ""


def brief(field):
    is_good = isinstance(field, dict) and field.get("status") == OK
    return f"{field['value']:.6g}" if is_good else field


def figure(text):
    try:
        return float(text)
    except ValueError:
        return None


def rows(table):
    return [line.split() for line in table.splitlines() if line.strip() and not line.startswith("#")]


def children(pid):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = stat.read_text().rpartition(") ")[2].split()
            if int(fields[1]) == pid:
                found.append((stat.parent, (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")))
    return found


def driver_files(daemon):
    """The driver's files that the daemon and its pollers have open."""
    names = set()
    for process in [Path(f"/proc/{daemon.pid}"), *(directory for directory, _ in children(daemon.pid))]:
        for descriptor in process.glob("fd/*"):
            with contextlib.suppress(OSError):
                names.add(os.readlink(descriptor))
    return sorted(name for name in names if name.startswith("/dev/nvidia"))


class Comparison:
    """Goes on after a difference, so that one run shows them all."""

    def __init__(self, bench):
        self.bench, self.differences, self.agreed = bench, [], 0
        self.uuid = output("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader").split()[0]

    def check(self, holds, what):
        print(f"  {'ok     ' if holds else 'DIFFERS'} {what}", flush=True)
        self.agreed += bool(holds)
        self.differences += [] if holds else [what]

    def near(self, name, ours, theirs, tolerance):
        agrees = ours is theirs if None in (ours, theirs) else abs(ours - theirs) <= tolerance
        self.check(agrees, f"{name} is {ours}, and nvidia-smi says {theirs}")

    @contextlib.contextmanager
    def part(self, title):
        print(f"\n== {title}", flush=True)
        try:
            yield
        except (
            AssertionError,
            LookupError,
            OSError,
            TypeError,
            ValueError,
            subprocess.SubprocessError,
        ) as error:
            self.check(False, f"{title}: {type(error).__name__}: {error}")

    def smi(self, field):
        command = ["nvidia-smi", "-i", self.uuid, f"--query-gpu={field}", "--format=csv,noheader,nounits"]
        return output(*command).strip()

    def card(self):
        return next((card for card in self.bench.query("gpus")["devices"] if card["id"] == self.uuid), {})

    def card_in(self, state):
        def probe():
            card = self.card()
            return card.get("health", {}).get("state") == f"HEALTH_STATE_{state}" and card

        return wait_for(f"the card to be {state.lower()}", probe)

    def readings(self, load):
        """Gives our readings, once they have been compared."""
        metrics = ",".join(map(str, GPM.values()))
        dmon = rows(
            shown("nvidia-smi", "dmon", "-i", self.uuid, "-s", "u", "-c", "4", "--gpm-metrics", metrics)
        )
        card = self.card()
        print(" ".join(f"{name}={brief(field)}" for name, field in card.items()))

        def ours(name, unit):
            return card[name]["value"] / unit if card[name]["status"] == OK else None

        for name, (field, unit, tolerance) in QUERIED.items():
            self.near(f"{load}: {name}", ours(name, unit), figure(self.smi(field)), tolerance)
        theirs = map(figure, dmon[-1][-len(GPM) :]) if dmon else [None] * len(GPM)
        for name, percent in zip(GPM, theirs, strict=True):
            if percent is None and name == "memoryActivity" and card["smActivity"]["status"] != OK:
                percent = figure(self.smi("utilization.memory"))
            self.near(f"{load}: {name}", ours(name, 0.01), percent, 10)

        # The power cap comes and goes under load, so one of several looks must agree.
        def throttles():
            mask = int(self.smi("clocks_throttle_reasons.active"), 16)
            names = sorted(f"THROTTLE_REASON_{name}" for name, bits in THROTTLES.items() if mask & bits)
            return sorted(self.card()["throttleReasons"]), names

        for _ in range(10):
            reasons, names = throttles()
            if reasons == names:
                break
            time.sleep(0.3)
        self.check(reasons == names, f"{load}: throttled by {reasons}, and nvidia-smi says {names}")
        return card

    def energy(self, load):
        """The growth of the energy is the power that nvidia-smi sees, and no reading lapses meanwhile."""
        points, watts, lapses = [], [], set()
        began = time.monotonic()
        while time.monotonic() - began < 5:
            card = self.card()
            reading = card["energyJoules"]
            points.append((time.monotonic() - reading["ageSeconds"], reading["value"]))
            watts.append(float(self.smi("power.draw")))
            stale = {
                name: it
                for name, it in card.items()
                if isinstance(it, dict) and "STALE" in it.get("status", "")
            }
            lapses |= {f"{name}: {it['reason']}" for name, it in stale.items()}
            time.sleep(0.2)
        (first, before), (last, after) = points[0], points[-1]
        theirs = statistics.mean(watts)
        self.near(f"{load}: energy a second", (after - before) / (last - first), theirs, 0.15 * theirs)
        self.check(not lapses, f"{load}: stale readings: {sorted(lapses)}")

    def process(self, load, pid):
        pmon = rows(shown("nvidia-smi", "pmon", "-i", self.uuid, "-s", "u", "-c", "3"))
        percents = [percent for row in pmon if row[1] == str(pid) and (percent := figure(row[3])) is not None]
        listed = {process["pid"]: process for process in self.card()["processes"]}
        share = listed[pid].get("utilization")
        ours = None if share is None else 100 * share
        self.near(f"{load}: the process's use", ours, percents[-1] if percents else None, 15)


def sensors(bench):
    """Activity, clocks, ECC, energy and a process's use agree with nvidia-smi, and a release closes the driver."""
    test = Comparison(bench)
    architecture = test.smi("compute_cap").replace(".", "")
    workload = bench.build("nvcc", "gpu/workload.cu", f"-arch=sm_{architecture}")
    with bench.daemon() as daemon:
        with test.part("idle"):
            shown("nvidia-smi", "-i", test.uuid, "-q", "-d", "ECC,PERFORMANCE,POWER,CLOCK,ROW_REMAPPER")
            wait_for("the first readings", lambda: test.card().get("memoryUsedBytes", {}).get("status") == OK)
            card = test.readings("idle")
            test.check(card["health"]["state"] == "HEALTH_STATE_HEALTHY", f"health is {card['health']}")
            test.check(card["xidCount"]["status"] == OK, f"the watch for XIDs is {card['xidCount']}")
        with test.part("the poller's cost"):
            before = sum(seconds for _, seconds in children(daemon.pid))
            time.sleep(5)
            used = sum(seconds for _, seconds in children(daemon.pid)) - before
            print(f"  the poller used {used / 5:.1%} of a core")

        for load, sign in (("memory", "memoryActivity"), ("tensor", "tensorActivity")):
            visible = {"CUDA_VISIBLE_DEVICES": test.uuid}
            with test.part(f"{load} load"), bench.injected(workload, load, env=visible) as process:
                expect(process.stdout.readline(), "the workload did not start")
                reading = test.readings(load)[sign]
                if reading["status"] == OK:
                    test.check(reading["value"] > 0.1, f"{load}: {sign} shows the load: {reading['value']}")
                with test.part(f"{load} load: energy"):
                    test.energy(load)
                if load == "tensor":
                    shown(bench.gputally, "gpus", "--long")
                test.process(load, process.pid)

        with test.part("release"):
            files, energy = driver_files(daemon), test.card()["energyJoules"].get("value", 0)
            test.check(files, f"before a release, the daemon has open {files}")
            test.check(shown(bench.gputally, "release", "--for", "60s"), "the release succeeds")
            files = driver_files(daemon)
            test.check(not files, f"after it, the daemon has open {files}")
            shown(bench.gputally, "gpus")
            shown(bench.gputally, "release", "--end")
            after = test.card_in("HEALTHY")["energyJoules"].get("value", 0)
            test.check(after > energy, f"the energy goes on, from {energy} J to {after} J")
        shown(bench.gputally, "events")
    print(bench.log.read_text())
    expect(not test.differences, "; ".join(test.differences))
    return f"{test.agreed} comparisons agree"
