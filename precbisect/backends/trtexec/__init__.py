"""TensorRT through its trtexec program, on this machine or over SSH. The exports share its flags."""
