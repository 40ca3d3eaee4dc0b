"""The commit that a project is at. Remotes are never read, since their URLs may hold tokens."""

import subprocess
from pathlib import Path
from typing import Any

MOST_SECONDS = 1.0  # Looking for changes may take far longer in a huge tree or on a network's disk.


def git_state(folder: Path) -> dict[str, Any] | None:
    """`None` without git, a repository or a commit. `dirty` is `None` if git was too slow."""
    if not any((each / ".git").exists() for each in (folder, *folder.parents)):
        return None
    # A run's own folder is often untracked, so untracked files do not count.
    status = _git(folder, "status", "--porcelain=v2", "--branch", "--no-ahead-behind", "-uno")
    if status is None:
        commit = _git(folder, "rev-parse", "--verify", "HEAD")
        return {"commit": commit[0], "branch": None, "dirty": None} if commit else None
    headers = dict(line[2:].split(" ", 1) for line in status if line.startswith("# "))
    commit_id, branch = headers.get("branch.oid", "(initial)"), headers.get("branch.head")
    if commit_id == "(initial)":
        return None
    return {
        "commit": commit_id,
        "branch": None if branch == "(detached)" else branch,
        "dirty": len(status) > len(headers),
    }


def short_commit(state: dict[str, Any]) -> str:
    """As `git describe --always --dirty` writes it."""
    return str(state["commit"])[:7] + ("-dirty" if state.get("dirty") else "")


def _git(folder: Path, *words: str) -> list[str] | None:
    # Without optional locks, a status neither rewrites the index nor gets in the way of a commit.
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *words]
    try:
        output = subprocess.check_output(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=MOST_SECONDS,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return output.decode(errors="replace").splitlines()
