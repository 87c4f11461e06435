"""Start states in bulk, and the proof that they are those of VMAS's own resets."""
