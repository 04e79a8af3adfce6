"""Where in a PyTorch model a node comes from, as far as its exporter recorded that."""

import ast
import re
from pathlib import PureWindowsPath

from onnx import NodeProto

# The dynamo exporter's stack has the innermost call last, and the TorchScript exporter's has it first.
_DYNAMO_FRAME = re.compile(r'^\s*File "(.+)", line (\d+)', re.MULTILINE)
_TORCHSCRIPT_FRAME = re.compile(r"^(.+\.py)\((\d+)\): ", re.MULTILINE)


def source_line(node: NodeProto) -> str | None:
    """The innermost one outside PyTorch itself, as "model.py:42". Its folders say nothing to others."""
    stacks = (entry.value for entry in node.metadata_props if entry.key == "pkg.torch.onnx.stack_trace")
    frames = _DYNAMO_FRAME.findall(next(stacks, ""))[::-1] or _TORCHSCRIPT_FRAME.findall(str(node.doc_string))
    # This kind of path splits at both kinds of slash.
    paths = ((PureWindowsPath(file), line) for file, line in frames)
    return next((f"{path.name}:{line}" for path, line in paths if "torch" not in path.parts), None)


def module_path(node: NodeProto) -> str | None:
    """The PyTorch module: in metadata from the dynamo exporter, in the name from the TorchScript one."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            try:
                return str(ast.literal_eval(entry.value)[-2]) or None
            except (ValueError, SyntaxError, IndexError, TypeError):
                return None
    if not node.name.startswith("/"):
        return None
    scopes = node.name.split("/")[1:-1]
    # A Sequential's child repeats its parent's name: "/layer1/layer1.0/conv1/Conv".
    kept = [a for a, b in zip(scopes, [*scopes[1:], ""], strict=False) if not b.startswith(f"{a}.")]
    return ".".join(kept) or None
