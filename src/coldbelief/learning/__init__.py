"""One pre-training loop and one fine-tuning loop, with their batches, checkpoints and calibration."""
