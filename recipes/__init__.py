"""One short training script per family of algorithms."""
