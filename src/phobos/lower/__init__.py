"""Passes from tile IR to gpu IR. They decide where each tile lives, and when it moves."""
