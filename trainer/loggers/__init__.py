"""Where records go. To add a tracker, write a `Logger` and name it in trackers.py."""
