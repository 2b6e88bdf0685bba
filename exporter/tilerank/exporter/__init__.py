"""From measured timings to a model file: reading, training, export and evaluation."""
