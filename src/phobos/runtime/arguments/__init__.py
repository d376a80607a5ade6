"""The arguments of a call, from any library's arrays to plain numbers."""
