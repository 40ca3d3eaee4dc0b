name: single
timeout: auto   # end a run that makes no progress for so long; auto: 30m, but one process only warns
