"""Speaks as trtexec does in one release, and injects faults. It knows nothing of models or numbers.

Its "engine" has one output for each entry of `outputs` in settings.json, which is a copy of an FP32 input.
It uses only the standard library, so that it starts at once.
"""

import json
import math
import os
import re
import signal
import struct
import sys
import time
from pathlib import Path

_ALWAYS = """onnx saveEngine loadEngine minShapes optShapes maxShapes shapes loadInputs noTF32 tacticSources
    timingCacheFile iterations warmUp duration exportOutput exportTimes device"""
_PINS = "fp16 int8 precisionConstraints layerPrecisions layerOutputTypes"
_RECENT = (
    "memPoolSize skipInference dumpRawBindingsToFile builderOptimizationLevel staticPlugins dynamicPlugins"
)
FLAGS = {
    "8.2.1": "fp16 precisionConstraints workspace buildOnly plugins",
    "8.5.2": f"{_PINS} workspace memPoolSize buildOnly plugins",
    "8.6.0": f"{_PINS} {_RECENT} workspace",
    "10.3.0": f"{_PINS} {_RECENT} stronglyTyped",
    "11.0.0": f"{_RECENT} stronglyTyped includeDataTransfers noCudaGraph",
}


def fail(reason):
    sys.exit(f"[01/02/2026-03:04:05] [E] {reason}\n&&&& FAILED TensorRT.trtexec")


def pairs(text):
    return dict(entry.rsplit(":", 1) for entry in text.split(",") if entry)


def write_outputs(flags, settings, inputs):
    version, entries = tuple(map(int, settings["version"].split("."))), []
    for name, source in settings["outputs"].items():
        data = inputs[source]
        if settings["version"].startswith("11") and "--includeDataTransfers" not in flags:
            data = bytes(len(data))
        values = struct.unpack(f"{len(data) // 4}f", data[: len(data) // 4 * 4])
        shape = settings.get("shape") or pairs(flags.get("--shapes", "")).get(source, str(len(values)))
        final = ""
        if "-1" in shape and version >= (10, 4):
            data, count = b"", len(values) // int(shape.partition("x")[0])
            final = f"Final shape is {shape.replace('-1', str(count))} reported by the output allocator.\n"
        elif "-1" in shape:
            data, values = b"", ()
        if "--dumpRawBindingsToFile" in flags:
            stem = re.sub(rb"[^\w.,-]", b"_", name.encode()).decode()
            file = f"{stem}.output.{shape.replace('x', '.')}.{'Float' if version < (9,) else 'fp32'}.raw"
            is_cut = version >= (10, 13) and len(file) > 150
            Path(f"{file[:73]}...{file[-73:]}" if is_cut else file).write_bytes(data)
            print(
                f"Writing file for input binding {source} (with datatype {settings.get('takes', 'fp32')} and"
            )
        listed = ", ".join("-nan" if math.isnan(value) else f"{value:g}" for value in values)
        entries.append(
            f'{{ "name" : "{name}"\n  , "dimensions" : "{shape}"\n  , "values" : [ {final}{listed} ]\n  }}'
        )
    if "--exportOutput" in flags:
        Path(flags["--exportOutput"]).write_text("[\n  " + "\n, ".join(entries) + "\n]\n", encoding="utf-8")
    if "--exportTimes" in flags:
        Path(flags["--exportTimes"]).write_text(json.dumps([{"computeMs": ms} for ms in (9, 1, 2)]))


def main(home, *arguments):
    home = Path(home)
    settings = json.loads((home / "settings.json").read_text())
    known = [f"--{flag}" for flag in f"{_ALWAYS} {FLAGS[settings['version']]}".split()]
    flags = dict(word.partition("=")[::2] for word in arguments)
    if "--help" in flags:
        print(*(f"  {flag}=spec    Unlike --int8" for flag in known), sep="\n")
        return print('     lib    ::= "CUDNN"\n        |"JIT_CONVOLUTIONS"\n     For example')
    if unknown := flags.keys() - set(known):
        fail(f"Unknown option: {min(unknown)}")
    if settings.get("fault") == "no GPU":
        sys.exit("Cuda failure: no CUDA-capable device is detected")
    print(f"[I] Selected Device: Stand-in GPU\n[I] TensorRT version: {settings['version']}", flush=True)
    if not Path(flags.get("--onnx") or flags["--loadEngine"]).exists():
        fail("Error opening file")

    inputs = {name: Path(file).read_bytes() for name, file in pairs(flags.get("--loadInputs", "")).items()}
    record = {"flags": flags, "pid": os.getpid(), "folder": str(Path.cwd())}
    record["inputs"] = {name: data.hex() for name, data in inputs.items()}
    record["files"] = {path.name: [path.stat().st_size, path.stat().st_mtime_ns] for path in Path().iterdir()}
    with (home / "calls").open("a") as calls:
        calls.write(json.dumps(record) + "\n")
    fault = settings.get("fault")
    if fault == "hang":
        time.sleep(600)
    if fault == "fail":
        fail("no tactic fits")
    if fault == "extra input":
        print("[I] Using random values for input extra")
    if "--saveEngine" in flags:
        Path(flags["--saveEngine"]).write_bytes(Path(flags["--onnx"]).read_bytes())
        if "--timingCacheFile" in flags:
            with Path(flags["--timingCacheFile"]).open("ab") as cache:
                cache.write(b"tick")
    else:
        write_outputs(flags, settings, inputs)
    if fault in ("SIGSEGV", "SIGKILL"):
        os.kill(os.getpid(), getattr(signal, fault))
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
