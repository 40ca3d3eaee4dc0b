"""What made a run: its code, commit, packages and hardware. See docs/resume.md."""
