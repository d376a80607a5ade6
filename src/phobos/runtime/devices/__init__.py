"""Where a variant runs: `cpu`, `sim` and `cuda`."""
