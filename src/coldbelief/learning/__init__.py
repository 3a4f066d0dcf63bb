"""One pre-training loop, one fine-tuning loop, their checkpoints, and the networks that they train."""
