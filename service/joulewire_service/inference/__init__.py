"""The Open Inference Protocol's messages, and the model repositories that its users have."""
