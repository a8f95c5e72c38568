"""Importing auto_LiRPA. Its release on PyPI (0.3) predates the NumPy and PyTorch that we use."""

import logging
import sys
from functools import cache
from importlib import import_module, metadata
from types import ModuleType
from typing import Any

import numpy as np
import torch

from robustbench_rl.errors import UsageError

_INSTALL = "Its own requirements pin an old PyTorch, so run: pip install appdirs && pip install --no-deps auto_LiRPA"


def _patch_for_0_3() -> None:
    arraysetops: Any = sys.modules.setdefault("numpy.lib.arraysetops", ModuleType("numpy.lib.arraysetops"))
    arraysetops.isin = np.isin

    helper: Any = import_module("torch.onnx.symbolic_helper")
    # The exporter's globals have moved between PyTorch releases; its own functions know where they are.
    exporter: Any = sys.modules[helper.parse_args.__module__]
    helper._set_opset_version = lambda version: setattr(exporter.GLOBALS, "export_onnx_opset_version", version)

    node: Any = torch._C.Node
    node.__getitem__ = lambda self, name: getattr(self, self.kindOf(name))(name)


@cache
def auto_lirpa() -> Any:
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    try:
        if metadata.version("auto_LiRPA") == "0.3":
            _patch_for_0_3()
        library = import_module("auto_LiRPA")
        logging.getLogger("auto_LiRPA.utils").setLevel(logging.CRITICAL)  # it logs each error before it raises it
        return library
    except ImportError as error:
        raise UsageError(f"These bounds need auto_LiRPA ({error}). {_INSTALL}") from None
    finally:  # it sets up logging for the whole process as it loads
        root.handlers = handlers
        root.setLevel(level)
