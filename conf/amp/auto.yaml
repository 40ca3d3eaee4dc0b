# The fastest precision that the device has natively.
name: auto
