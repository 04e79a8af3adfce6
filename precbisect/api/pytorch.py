"""From a torch.nn.Module and its samples to ONNX and named arrays. PyTorch is never imported here."""

import inspect
import sys
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from precbisect.errors import ModelError, SampleError
from precbisect.samples.limits import MAX_SAMPLES, require_count

# The oldest that PyTorch's exporter writes, and so the one that the most runtimes read.
_OPSET = 18
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def as_onnx(model: Any, inputs: Any) -> tuple[Any, Any]:
    """Anything but a module is returned as it is. An axis on which the samples differ becomes dynamic."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        return model, inputs
    samples = [_named(model, item, number) for number, item in enumerate(_items(torch, inputs))]
    require_count(len(samples), "The source of samples")
    if odd := [at for at, each in enumerate(samples) if _ranks(each) != _ranks(samples[0])]:
        raise SampleError(
            f"Sample {odd[0]} has other tensors, or other ranks, than sample 0. Make them alike."
        )
    # The exporter takes an axis of length 1 for a constant.
    example = max(
        samples, key=lambda sample: [sum(size > 1 for size in each.shape) for each in sample.values()]
    )
    dynamic = {
        name: {
            axis: torch.export.Dim.DYNAMIC
            for axis in range(tensor.ndim)
            if any(each[name].shape[axis] != tensor.shape[axis] for each in samples)
        }
        for name, tensor in example.items()
    }
    place = next((each.device for each in model.parameters()), "cpu")
    modes = {module: module.training for module in model.modules()}
    try:
        program = torch.onnx.export(
            model.eval(),
            kwargs={name: tensor.to(place) for name, tensor in example.items()},
            input_names=list(example),
            dynamic_shapes=dynamic if any(dynamic.values()) else None,
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    except ImportError as error:
        raise ModelError(
            f'Exporting a module needs {error.name}. Run `pip install "precbisect[torch]"`.'
        ) from error
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise ModelError(
            f"PyTorch cannot export this {type(model).__name__}: {cause}. Mend that, or export it yourself "
            "and pass the ONNX file."
        ) from error
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    proto = program.model_proto
    proto.graph.name = type(model).__name__
    # The exporter drops an argument that the module never reads.
    used = [info.name for info in proto.graph.input]
    return proto, [{name: sample[name] for name in used} for sample in samples]


def _items(torch: Any, inputs: Any) -> list[Any]:
    """A tensor, a dict or a tuple of tensors is one sample. Anything else that iterates holds samples."""
    is_call = isinstance(inputs, tuple) and all(map(torch.is_tensor, inputs))
    if torch.is_tensor(inputs) or isinstance(inputs, Mapping) or (is_call and inputs):
        return [inputs]
    items = (
        list(islice(inputs, MAX_SAMPLES + 1))
        if isinstance(inputs, Iterable) and not isinstance(inputs, str)
        else []
    )
    if not items:
        raise SampleError(
            "A torch.nn.Module needs samples to be exported with. Pass inputs= a tensor, a dict or tuple of "
            "tensors, a list of those, or a DataLoader."
        )
    return items


def _named(model: Any, item: Any, number: int) -> dict[str, Any]:
    """By the parameters of `forward`. What it does not take, such as a DataLoader's labels, is left out."""
    torch, parameters = sys.modules["torch"], inspect.signature(model.forward).parameters
    if not isinstance(item, Mapping):
        names = (name for name, each in parameters.items() if each.kind in _POSITIONAL)
        item = dict(zip(names, item if isinstance(item, list | tuple) else [item], strict=False))
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    # In the order of the signature, which is the one that the exporter gives the graph's inputs.
    names = (name for name in (*parameters, *(item if takes_any else ())) if name in item)
    try:
        sample = {name: torch.as_tensor(item[name]) for name in names}
    except (TypeError, ValueError, RuntimeError) as error:
        raise SampleError(
            f"Sample {number} holds something that is no tensor: {error}. Pass only tensors."
        ) from error
    if not sample:
        raise SampleError(
            f"Sample {number} has nothing for forward({', '.join(parameters)}). Use those names."
        )
    return sample


def _ranks(sample: Mapping[str, Any]) -> dict[str, int]:
    return {name: tensor.ndim for name, tensor in sample.items()}
