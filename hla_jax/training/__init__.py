"""Fine-tuning, and the parts from which a training loop is made."""
