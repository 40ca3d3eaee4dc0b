"""`trainer compare`: runs side by side, ranked. It reads their folders and needs no torch."""
