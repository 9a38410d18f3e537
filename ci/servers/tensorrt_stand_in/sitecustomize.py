"""Lets the real dynamo.trtllm import TensorRT-LLM and PyTorch where neither is installed.

Each module of the missing packages is empty, and makes up an empty class for any name. The few
names that must do something are in `engine`.
"""

import importlib.machinery
import sys
import types

MISSING = (
    *("tensorrt_llm", "torch", "transformers", "huggingface_hub", "safetensors"),
    *("numpy", "PIL", "redis", "blake3", "fsspec"),
)


class Module(types.ModuleType):
    __version__ = "1.3.0"

    def __getattr__(self, name):
        import engine

        if name.startswith("__"):
            raise AttributeError(name)
        made_up = type(name, (Exception,), {})
        if not name.endswith(("Error", "Exception")):
            made_up = engine.AnyClass(name, (engine.Anything,), {})
        return engine.NAMES.setdefault(name, made_up)


class Importer:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in MISSING:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Module(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.append(Importer())
