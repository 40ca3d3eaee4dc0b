# Any scheduler by name or dotted path: sched.name=CosineAnnealingLR. Other keys go to its constructor.
name: ???
