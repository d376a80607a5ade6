"""Passes from tile IR to tile IR. They bring programs that mean the same to one form."""
