"""Record a model on photos, then fit: sinks, heads, directions, refinement, tuning."""
