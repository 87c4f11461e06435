"""Compile an unmodified scenario: trace its step, lower it to scalars, and emit one kernel."""
