name: fixed
steps: 2   # micro-batches per step and process
