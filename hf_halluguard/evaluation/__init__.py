"""Benchmarks, one a file, over one runner. Scoring imports no torch."""
