"""What runs in a framework's process.

That interpreter may have only the standard library, NumPy and its framework, so this package
imports nothing else from `parity`, and keeps to the syntax of Python 3.9.
"""
