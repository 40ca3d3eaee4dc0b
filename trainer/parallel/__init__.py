"""The ranks of a run, and the engines that spread a model over them."""
