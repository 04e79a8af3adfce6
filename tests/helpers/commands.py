"""The command line, run in this process."""

import sys

import numpy as np
import onnx

from precbisect import cli


def save_case(folder, model, samples):
    """Return the paths of the model and of its samples, as text."""
    onnx.save(model, folder / "model.onnx")
    np.save(folder / "x.npy", np.stack([sample["x"] for sample in samples]))
    return str(folder / "model.onnx"), str(folder / "x.npy")


def run_cli(monkeypatch, capsys, *arguments):
    """The command line in this process: its status, standard output and standard error."""
    monkeypatch.setattr(sys, "argv", ["precbisect", *map(str, arguments)])
    capsys.readouterr()
    try:
        cli.main()
    except SystemExit as stop:
        return stop.code, *capsys.readouterr()
    raise AssertionError("The command gave no status.")
