"""TensorRT and TensorRT-RTX. Only the worker process imports them."""
