"""A small process beside each rank, for when no thread of that rank can run.

Native code that keeps the GIL stops the watchdog's thread and Python's signal handlers alike. This
file runs as a script, without the package. It must start in milliseconds, so it imports late.
"""

import os
import select
import signal
import sys
import time

SECONDS_FOR_A_STACK = 2.0
SECONDS_TO_WRITE = 5.0  # The disk or the terminal may be the very thing that hangs.
ADVICE = "The checkpoints are whole. If it was only slow, raise parallel.timeout or make it null."


def main() -> None:
    rank, wakeups, stacks = map(int, sys.argv[1:4])  # A process id and two file descriptors.
    tick, stop_signals = float(sys.argv[4]), bytes(map(int, sys.argv[5].split()))
    sys.path.append(sys.argv[6])  # psutil is there.
    for number in (signal.SIGINT, signal.SIGUSR2, *stop_signals):
        signal.signal(number, signal.SIG_IGN)  # A scheduler signals every process of a job.

    # The watchdog sends a line at each tick: how long it may be silent, the same if a signal
    # comes meanwhile, and what to say then.
    orders, silent, is_signalled = [b"inf", b"inf", b"{}"], 0.0, False
    while os.getppid() == rank:
        before = time.monotonic()
        ready, _, _ = select.select([0, wakeups], [], [], 2 * tick)
        if 0 in ready:
            if not (lines := os.read(0, 1 << 20).splitlines()):
                return
            orders, silent, is_signalled = lines[-1].split(maxsplit=2), 0.0, False
        elif ready or not _is_suspended(rank):
            silent += min(time.monotonic() - before, 4 * tick)  # This one may have been, too.
        if wakeups in ready and set(os.read(wakeups, 1 << 16)) & set(stop_signals):
            is_signalled = True
            os.write(1, b"!")
        if silent >= float(orders[1 if is_signalled else 0]):
            _end(rank, stacks, orders[2])
            return


def _is_suspended(pid: int) -> bool:
    """By Ctrl-Z, SIGSTOP or a debugger such as gdb."""
    import psutil

    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False


def _end(rank: int, stacks: int, orders: bytes) -> None:
    import json

    told = json.loads(orders)
    name, threads = told["name"], stacks_of([rank], stacks)
    stack = (
        "\n".join(each for each in threads if "parallel/hangs/" not in each) or "It gave no stack."
    )
    report(f"{name} is in native code that keeps the GIL:\n{stack}", None, told["records"])
    # The other ranks can say more, and end with a proper status, if they are given the time.
    deadline = time.monotonic() + told["grace"]
    while os.getppid() == rank and time.monotonic() < deadline:
        time.sleep(0.05)
    if os.getppid() == rank:
        cause = f"{name} is stuck in native code that keeps the GIL, so it was killed. {ADVICE}"
        report("", cause, told["records"])
        kill_children(rank)
        os.kill(rank, signal.SIGKILL)


def stacks_of(pids: list[int], file: int) -> list[str]:
    """The stack of each thread of these processes, whose faulthandler writes to `file`."""
    stacks: list[str] = []
    for pid in pids:  # They take turns, as each writes in many small pieces.
        start = end = os.fstat(file).st_size
        try:
            os.kill(pid, signal.SIGURG)
        except OSError:
            continue
        deadline = time.monotonic() + SECONDS_FOR_A_STACK
        while time.monotonic() < deadline:
            time.sleep(0.05)
            earlier, end = end, os.fstat(file).st_size
            if start < end == earlier:
                break
        stacks += os.pread(file, end - start, start).decode(errors="replace").split("\n\n")
    return [each.strip() for each in stacks if each.strip()]


def kill_children(pid: int) -> None:
    """Loader workers ignore SIGTERM, and a stuck one would never notice that its rank is gone."""
    from contextlib import suppress

    import psutil

    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error, OSError):
            # One in a session of its own is meant to finish by itself, as a tracker's upload is.
            if sys.platform == "win32" or os.getsid(child.pid) == os.getsid(pid):
                child.kill()


def report(details: str, cause: str | None, records: dict[str, str]) -> None:
    """Shows a hang and puts it on record, without any lock that a stuck thread may hold.

    `records` may give the run's `folder`, the `inode` of its lock, and a file for the `launcher`.
    """
    from threading import Thread

    writers = [
        Thread(target=write, args=(details, cause, records), daemon=True)
        for write in (_write_to_stderr, _write_to_folder)
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join(SECONDS_TO_WRITE)


def _write_to_stderr(details: str, cause: str | None, records: dict[str, str]) -> None:
    from contextlib import suppress
    from pathlib import Path

    with suppress(OSError):
        text = f"\n{details}\n" if details else ""
        if cause and "launcher" in records:  # It shows the cause itself, once.
            Path(records["launcher"]).write_text(cause, encoding="utf-8")
        elif cause:
            text += f"Error: {cause}\n"
        show_cursor = "\x1b[?25h" if os.isatty(2) else ""
        os.write(2, (show_cursor + text).encode(errors="backslashreplace"))


def _write_to_folder(details: str, cause: str | None, records: dict[str, str]) -> None:
    import json
    from contextlib import suppress
    from pathlib import Path

    with suppress(KeyError, OSError, ValueError):
        folder = Path(records["folder"])
        if str((folder / ".lock").stat().st_ino) != records["inode"]:
            return  # Another run may be there by now.
        with (folder / "train.log").open("a", encoding="utf-8", errors="backslashreplace") as log:
            now = time.strftime("%Y-%m-%d %H:%M:%S")
            log.writelines(f"{now} {text}\n" for text in (details, cause) if text)
        summary = json.loads((folder / "summary.json").read_bytes())
        if cause and summary["status"] == "running":
            staging = folder / f".summary.json.{os.urandom(4).hex()}.partial"
            failed = summary | {"status": "failed", "error": cause}
            staging.write_text(json.dumps(failed, indent=2) + "\n", encoding="utf-8")
            staging.replace(folder / "summary.json")


if __name__ == "__main__":
    main()
