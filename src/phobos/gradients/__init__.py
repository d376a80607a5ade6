"""Derives a kernel's backward kernels, as source. `derivation` lists the steps, and docs/gradients.md has the rules."""
