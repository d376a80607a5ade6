"""The way from a call to the device, and the cache that shortens it."""
