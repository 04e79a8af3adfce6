"""The emulator: FP32 arithmetic in ONNX Runtime, rounded wherever the typing has a low-format tensor."""
