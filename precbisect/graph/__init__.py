"""The ONNX graph: loading it, naming its nodes, deciding its types, and writing it back."""
