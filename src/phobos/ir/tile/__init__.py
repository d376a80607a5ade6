"""The `tile` dialect, which says what a kernel computes."""
