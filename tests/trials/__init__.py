"""Healthy and faulty results whose right verdict is known, for the tests and the benchmark."""
