"""Exporting to ONNX. Importing this skips the test unless all that it needs is installed."""

import pytest
import torch

import tilemoe

try:
    tilemoe.onnx.library_path()
except tilemoe.UnavailableError as error:
    pytest.skip(str(error), allow_module_level=True)
onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


def exported(module, *inputs, **options):
    program = torch.onnx.export(module.eval(), inputs, verbose=False, **options)
    program.initialize_inference_session(tilemoe.onnx.session)
    return program
