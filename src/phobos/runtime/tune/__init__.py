"""Chooses the tuned constants, from a kept result or by timing the variants."""
