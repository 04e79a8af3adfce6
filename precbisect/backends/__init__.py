"""The runtimes that run a model under a typing: the emulator, ONNX Runtime on CUDA, and TensorRT."""
