"""The `pgpu` dialect, which says how a kernel runs. MLIR has a `gpu` dialect of its own, hence the prefix."""
