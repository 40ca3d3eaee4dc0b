"""Checks the trainer on this machine's GPU, with random models and no network.

scripts/check_gpu [device=cuda|cpu] [--only contract verify ...] [--minutes M]

With device=cpu the same checks run on tiny models. The exit status is 1 if a check fails or runs
out of time. CUDA_VISIBLE_DEVICES picks the GPUs; with two, verify also tries two processes.
"""

import argparse
import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

PRECISIONS = ("fp32", "tf32", "bf16", "fp16")
# Each names a function of checks.py and its arguments. The slowest come first.
CHECKS = [
    "compile causal_lm",
    "compile classify",
    *(f"verify {name}" for name in PRECISIONS),
    "contract full",
    "contract lora",
    *(f"padding_free {name}" for name in PRECISIONS),
    "optimizers",
    "out_of_memory",
    "benchmark",
]
ALONE = "benchmark"  # Its timings need the machine to themselves.
AT_ONCE = {"cuda": 6, "cpu": 2}
LINES_OF_A_LOG = 40
# Importing torch's CUDA libraries may start CUDA, which a fork cannot inherit.
PRELOADED = {"cuda": [], "cpu": ["checks", "peft", "trainer.runs.train", "torch._dynamo"]}

Result = tuple[str, str]  # The first is pass, FAIL or skipped, and the second says more.


class Job:
    """One check in a process group of its own, since an error in CUDA spoils a whole process."""

    def __init__(self, name: str, device: str, scratch: Path) -> None:
        self.name, self.folder = name, scratch / name.replace(" ", "-")
        self.folder.mkdir()
        self.started = time.monotonic()
        context = multiprocessing.get_context("forkserver")
        self.process = context.Process(target=_check, args=(name, device, self.folder))
        self.process.start()

    def finish(self) -> Result:
        """Ends whatever is still running."""
        is_late = self.process.is_alive()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid or 0, signal.SIGKILL)
        self.process.kill()
        self.process.join()
        if (written := self.folder / "result").exists():
            verdict, _, detail = written.read_text().partition(" ")
            return verdict, detail
        ended = f"Its process ended with status {self.process.exitcode}."
        return "FAIL", "It ran out of time." if is_late else ended

    def end_of_log(self) -> str:
        log = self.folder / "log"
        lines = log.read_text(errors="replace").splitlines() if log.exists() else []
        return "\n".join([f"\n--- {self.name}", *lines[-LINES_OF_A_LOG:]])


def _check(name: str, device: str, folder: Path) -> None:
    os.setsid()
    os.chdir(folder)
    with (folder / "log").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    function, *arguments = name.split()
    try:
        checks: Any = importlib.import_module("checks")
        result = "pass " + getattr(checks, f"check_{function}")(device, folder, *arguments)
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        is_skipped = type(error).__name__ == "Skipped"
        result = f"skipped {first_line}" if is_skipped else f"FAIL {error!r:.160}"
    sys.stdout.flush()
    (folder / "result").write_text(result)


def results(
    names: list[str], device: str, scratch: Path, deadline: float
) -> Iterator[tuple[Job, Result]]:
    waiting, running = list(names), []
    room = min(AT_ONCE[device], os.cpu_count() or 1)
    try:
        while waiting or running:
            while waiting and len(running) < (1 if waiting[0] == ALONE else room):
                running.append(Job(waiting.pop(0), device, scratch))
            ended = wait([job.process.sentinel for job in running], deadline - time.monotonic())
            for job in [job for job in running if job.process.sentinel in ended or not ended]:
                running.remove(job)
                job.process.join(1 if ended else 0)
                yield job, job.finish()
    finally:
        for job in running:
            job.finish()


def set_environment(device: str, scratch: Path) -> None:
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
    os.environ |= {"TRAINER_CACHE": str(scratch / "cache"), "TMPDIR": str(scratch)}
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    threads = 1 if device == "cpu" else max(1, (os.cpu_count() or 1) // AT_ONCE[device])
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    if device == "cpu":  # eval, predict and the benchmark would take a GPU if they saw one.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    multiprocessing.set_forkserver_preload(PRELOADED[device])


def main() -> int:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("check_gpu", description=__doc__, formatter_class=formatter)
    kinds = list(dict.fromkeys(name.split()[0] for name in CHECKS))
    devices = ["device=cuda", "device=cpu"]
    parser.add_argument("device", nargs="?", choices=devices, default=devices[0])
    parser.add_argument("--only", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--minutes", type=float, default=9.5, help="the limit for all checks")
    given = parser.parse_args()
    device, deadline = given.device.removeprefix("device="), time.monotonic() + 60 * given.minutes
    names = [name for name in CHECKS if name.split()[0] in given.only]
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    verdicts, logs = [], []
    with tempfile.TemporaryDirectory(prefix="check-gpu-") as name:
        set_environment(device, scratch := Path(name))
        for group in (["machine"], names):
            for job, (verdict, detail) in results(group, device, scratch, deadline):
                seconds = time.monotonic() - job.started
                print(f"{job.name:19}{verdict:8}{seconds:4.0f}s  {detail}", flush=True)
                verdicts.append(verdict)
                logs += [job.end_of_log()] if verdict == "FAIL" else []
            if logs:
                break
    for log in logs:
        print(log)
    passed, failed, skipped = map(verdicts.count, ("pass", "FAIL", "skipped"))
    print(f"\n{passed} passed, {failed} failed, {skipped} skipped.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
