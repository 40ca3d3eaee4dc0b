# One pass per step and process.
name: none
