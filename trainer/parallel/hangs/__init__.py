"""Notices that a run hangs, says where, and ends it. `watchdog.py` is the place to start."""
