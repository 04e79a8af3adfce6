"""Comparing FP16 with FP32 layer by layer, and explaining what is found."""
