"""The steps of the GPU check. Each gives a line on what it found, or raises."""

import difflib
import json
import shutil
import statistics
import time

from bench import (
    Skipped,
    account,
    cupti_flags,
    expect,
    expect_figures,
    output,
    python_with,
    toolkit,
    wait_for,
)
from cost_options import cost_options
from nccl_hang import nccl_hang
from sensors import sensors
from soak import soak

MIB = 1 << 20


def smi(fields):
    lines = output("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits").splitlines()
    return [line.split(", ") for line in lines]


def cuda_status(process):
    return next(
        runtime["status"] for runtime in process["runtimes"] if runtime["kind"] == "RUNTIME_KIND_CUDA"
    )


def gpus(bench):
    """`gputally gpus` agrees with nvidia-smi while a known process keeps a card busy."""
    with bench.daemon(), bench.injected(bench.workload(), "steady") as process:
        process.stdout.readline()

        def busy_card():
            cards = bench.query("gpus")["devices"]
            return (
                any(card["utilization"].get("value", 0) > 0.9 and card["processes"] for card in cards)
                and cards
            )

        cards = {card["id"]: card for card in wait_for("a busy card", busy_card)}
        theirs = smi(
            "uuid,name,pci.bus_id,memory.total,memory.used,temperature.gpu,power.draw,utilization.gpu"
        )
        for uuid, name, bus, *readings in theirs:
            card = cards[uuid]
            expect(
                (card["name"], card["pciAddress"]) == (name, bus[-12:].lower()),
                f"{card} is not {name} at {bus}",
            )
            scales = {
                "memoryTotalBytes": (MIB, 1),
                "memoryUsedBytes": (MIB, 64),
                "temperatureCelsius": (1, 3),
                "powerWatts": (1, 40),
                "utilization": (0.01, 10),
            }
            for (field, (unit, tolerance)), value in zip(scales.items(), readings, strict=True):
                ours = card[field].get("value")
                agrees = ours is None if "N/A" in value else abs(ours / unit - float(value)) <= tolerance
                expect(agrees, f"{field} is {ours}, and nvidia-smi says {value}")
        listed = [seen["pid"] for card in cards.values() for seen in card["processes"]]
        expect(process.pid in listed, f"process {process.pid} is not among {listed}")
    return f"{len(theirs)} card(s) agree"


def known_work(bench):
    """Kernel lengths and copy sizes equal the program's own account, with either kind of cudart."""
    for runtime in ("static", "shared"):
        job, text = bench.measure(bench.workload(runtime), "known")
        own, device = account(text), job["devices"][0]
        expect_figures(device, own["device"])
        expect_figures(device["copySplit"], own["copySplit"])
        expect_figures(job["totals"], own["totals"])
        expect(not job["unseen"], job["unseen"])
    return f"kernels took {device['kernelSeconds']:.6f} s, and {own['device']['kernelSeconds']:.6f} s by their own clock"


def live(bench):
    """A kernel in flight is unknown rather than idle, and a busy queue's time arrives promptly."""
    with bench.daemon():
        with bench.injected(bench.workload(), "long") as process:
            process.stdout.readline()
            job = wait_for("the process", lambda: bench.process(process.pid))["jobId"]

            def device():
                return next(iter(bench.query("report", job)["devices"]), {})

            before = wait_for("unknown time", lambda: (now := device()).get("unknownSeconds", 0) > 1 and now)
            calls = [thread.get("call") for thread in bench.process(process.pid)["threads"]]
            expect(calls == ["cudaDeviceSynchronize"], f"the calls are {calls}")
            after = wait_for("more unknown time", lambda: (now := device())["unknownSeconds"] > 2 and now)
            expect(after["idleSeconds"] <= before["idleSeconds"] + 0.01, f"idle time grew: {before} {after}")
            process.stdout.readline()
            ended = time.monotonic()
            wait_for("the kernel's time", lambda: device()["kernelSeconds"] > 3)
            delay = time.monotonic() - ended
        with bench.injected(bench.workload(), "steady") as process:
            process.stdout.readline()
            began, lag = time.monotonic(), 0
            job = wait_for("the process", lambda: bench.process(process.pid))["jobId"]
            while (running := time.monotonic() - began) < 4:
                lag = max(lag, running - device().get("kernelSeconds", 0))
    expect(max(delay, lag) < 1, f"device time came {delay:.2f} s and {lag:.2f} s late")
    return f"a long kernel showed {delay:.2f} s after its end; a busy queue lagged by at most {lag:.2f} s"


def identities(bench):
    """Each ordinal maps to the card that CUDA itself names, whatever CUDA_VISIBLE_DEVICES says."""
    uuids = [uuid for (uuid,) in smi("uuid")]
    backwards = ",".join(map(str, reversed(range(len(uuids)))))
    values = ["0", backwards, uuids[-1], uuids[-1][:12], "0,99", "", "-1"]
    for value in values:
        job, text = bench.measure(bench.workload(), "identities", env={"CUDA_VISIBLE_DEVICES": value})
        seen = [device for process in job["processes"] for device in process["devices"]]
        ours = [
            device["deviceId"][4:].replace("-", "")
            for device in sorted(seen, key=lambda seen: seen["localId"])
        ]
        expect(ours == account(text)["uuids"], f"with {value!r} the map is {seen}, and CUDA says {text}")
    return f"{len(values)} values"


def pytorch(bench):
    """A training loop with forked loaders gives the same loss, and NCCL's kernel is kept apart."""
    train = [*python_with("torch", "train.py"), "small"]
    bare = account(output(*train, "--profile"))
    job, text = bench.measure(*train, "--nccl")
    device = job["devices"][0]
    expect(abs(account(text)["loss"] - bare["loss"]) < 1e-3, f"the loss changed: {text} {bare}")
    expect(len(job["processes"]) == 1 and not job["unseen"], f"{job['processes']} {job['unseen']}")
    expect(int(device["kernels"]) > 1000 and int(device["collectiveKernels"]) > 0, device)

    job, text = bench.measure(*train, "--profile")
    own = account(text)
    expect(own["profiledEvents"] == bare["profiledEvents"], f"torch.profiler lost events: {own} {bare}")
    expect(
        abs(own["profiledSeconds"] / bare["profiledSeconds"] - 1) < 0.05, f"its times changed: {own} {bare}"
    )
    expect(cuda_status(job["processes"][0]) == "RUNTIME_STATUS_STEPPED_ASIDE", job["processes"])
    return f"{device['kernels']} kernels; torch.profiler saw its {own['profiledEvents']} events after the hand-over"


def jax(bench):
    """JAX's profiler, which looks CUPTI's functions up by name, is given CUPTI too."""
    script = python_with("jax", "jax_profile.py")
    bare = account(output(*script))
    job, text = bench.measure(*script)
    expect(account(text) == bare and bare["profiledEvents"] > 0, f"the profile changed: {text} {bare}")
    expect(cuda_status(job["processes"][0]) == "RUNTIME_STATUS_STEPPED_ASIDE", job["processes"])
    return f"its profiler saw its {bare['profiledEvents']} events after the hand-over"


def opencl(bench):
    """On the vendor's OpenCL, counts, bytes and kernel time are right, and the card has its usual ID."""
    if not shutil.which("clinfo") or "CL_DEVICE_TYPE_GPU" not in output("clinfo", "--raw"):
        raise Skipped("needs clinfo, and an OpenCL platform with a GPU")

    def built(name):
        return bench.build("cc", f"workloads/opencl_{name}.c", "-pthread", "-lOpenCL")

    for command in (
        [built("transfers")],
        [built("queues"), "ends-by", "finish"],
        [built("queues"), "overlap"],
    ):
        job, text = bench.measure(*command)
        expect(job["devices"], f"no device was measured; does this libOpenCL.so load layers? {job['unseen']}")
        own, device = account(text), job["devices"][-1]
        expect_figures(
            device, {name: value for name, value in own.items() if name != "summedSeconds" and value}
        )
        expect([device["deviceId"]] in smi("uuid"), device["deviceId"])
    expect(not job["unseen"], job["unseen"])
    alone, measured = output(built("observer")), bench.measure(built("observer"))[1]
    # Reference counts are not promised, and nor is what differs between two runs without the layer.
    first, second, third = (text.splitlines() for text in (alone, output(built("observer")), measured))
    steady = [
        at for at, (one, other) in enumerate(zip(first, second)) if one == other and "references" not in one
    ]
    kept = [[lines[at] for at in steady if at < len(lines)] for lines in (first, third)]
    changes = "\n".join(difflib.unified_diff(*kept, lineterm="", n=1))
    expect(not changes, f"the program can tell that it is measured:\n{changes}")
    return f"kernels took {device['kernelSeconds']:.6f} s, and {own['kernelSeconds']:.6f} s by their events"


def mpi_buffers(bench):
    """MPI calls on device buffers are counted when that is asked for, and those on host buffers are not."""
    root = toolkit()
    flags = [f"-I{root}/include", f"-L{root}/lib64", f"-Wl,-rpath,{root}/lib64", "-lcudart"]
    command = bench.build("mpicc", "gpu/mpi_buffers.c", *flags)
    alone = {"OMPI_MCA_ess_singleton_isolated": "1", "OMPI_MCA_btl": "self"}
    plain = account(bench.measure(command, env=alone)[1])
    job, text = bench.measure(command, env=alone | {"GPUTALLY_MPI_DEVICE_BUFFERS": "1"})
    own = account(text)
    expect_figures(job["totals"], {"mpiDeviceBufferCalls": own["calls"]})
    return f"a call took {plain['device']:.0f} ns; counting, {own['device']:.0f} ns from the device and {own['host']:.0f} ns from the host"


def load(bench):
    """`gputally load` and its report agree. Managed memory is left out, since it can hang a GPU."""
    lines = [""]
    card = json.loads(output(bench.gputally, "load", "--list", "--json", "--device=cuda:0"))["devices"][0]
    for memory in (kind for kind in card["memoryKinds"] if kind in ("device", "pinned")):
        for touch in ("none", "once", "continuous"):
            flags = [f"--memory={memory}", f"--touch={touch}", "--size=256MiB", "--duration=1s", "--json"]
            job, text = bench.measure(bench.gputally, "load", "--device=cuda:0", *flags)
            own, seen = json.loads(text)["devices"][0], job["devices"][0]
            fields = ("kernels", "kernelSeconds", "hostToDeviceBytes", "deviceToHostBytes")
            expect_figures(seen, {name: own[name] for name in fields})
            expect(own.get("wrongWords") == (None if touch == "none" else 0), own)
            rate = own.get("bandwidthBytesPerSecond", 0) / 1e9
            lines.append(
                f"{memory:8}{touch:12}{seen['kernelSeconds']:.4f} s against {own['kernelSeconds']:.4f} s, {rate:.0f} GB/s"
            )
    findings = output(bench.gputally, "doctor", "--load=cuda:0")
    expect("the report agrees with the load" in findings, findings)
    return "\n".join(lines)


def cost(bench):
    """Microseconds at each level: the best of several processes' medians, taken in turns."""
    commands = [[bench.workload(), "cost"], [*python_with("torch", "train.py"), "large", "small"]]
    levels, runs = ("off", "states", "full"), {}
    for _ in range(3):
        for level in levels:
            for command in commands:
                job, text = bench.measure(*command, env={"GPUTALLY_LEVEL": level})
                own = account(text)
                if level == "full" and "kernels" in own:
                    expect_figures(job["devices"][0], {"kernels": own["kernels"]})
                for name, value in own.items():
                    runs.setdefault((name, level), []).append(value)
    rows = {
        "launch": "empty launch",
        "replay": "replay of 100 kernels",
        "large": "large training step",
        "small": "small training step",
    }
    lines = [f"\n{'':24}" + "".join(f"{level:>22}" for level in levels) + f"{'spread when off':>18}"]
    for name, title in rows.items():
        off = runs[name, "off"]
        cells = [
            f"{min(runs[name, level]):.1f} ({min(runs[name, level]) / min(off) - 1:+.1%})" for level in levels
        ]
        spread = (max(off) - min(off)) / statistics.median(off)
        lines.append(f"{title:24}" + "".join(f"{cell:>22}" for cell in cells) + f"{spread:>18.1%}")
    return "microseconds" + "\n".join(lines)


def record(bench):
    """Saves CUPTI's callbacks and records, for tests/fixtures/cuda."""
    recorder = bench.library("gpu/recorder.c", *cupti_flags())
    env = {"CUDA_INJECTION64_PATH": str(recorder), "RECORDING": str(bench.results / "known.txt")}
    own = account(output(bench.workload(), "known", env=env))
    (bench.results / "known.json").write_text(json.dumps(own, indent=2) + "\n")
    return f"wrote known.txt and known.json in {bench.results}"


ALL = [gpus, sensors, known_work, live, identities, pytorch, jax, opencl, mpi_buffers, load, cost, record]
ALL += [nccl_hang, cost_options, soak]
