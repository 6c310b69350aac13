"""Reading Megatron's pickles as plain data. Nothing that they name is imported or called."""

import pickle
from pathlib import Path
from typing import IO, Any

from treadle.errors import InputError

_DCP = "torch.distributed.checkpoint"
_CONTAINERS = {"torch.Size": tuple, "collections.OrderedDict": dict}
_RECORDS = {
    # The index of the tensors.
    f"{_DCP}.metadata": "Metadata MetadataIndex StorageMeta TensorStorageMetadata "
    "BytesStorageMetadata ChunkStorageMetadata TensorProperties _MEM_FORMAT_ENCODING",
    f"{_DCP}.filesystem": "_StorageInfo _StoragePrefix",
    f"{_DCP}.planner": "SavePlan WriteItem WriteItemType TensorWriteData BytesIOWriteData",
    "megatron.core.dist_checkpointing.strategies.torch": "MCoreMetadata MCoreSavePlan",
    "torch.serialization": "_get_layout",
    "torch": "float32 float16 bfloat16 float64 uint8 int32 int64 FloatStorage LongStorage",
    "pathlib": "PosixPath",
    "pathlib._local": "PosixPath",
    # The arguments of the run, and what is saved beside them.
    "argparse": "Namespace",
    "types": "SimpleNamespace",
    "signal": "Signals",
    "torch._utils": "_rebuild_tensor_v2",
    "megatron.core.enums": "ModelType",
    "megatron.core.transformer.enums": "AttnBackend CudaGraphScope",
    "megatron.core.rerun_state_machine": "RerunMode RerunState RerunDiagnostic",
    # Some releases of Python 3.11 pickle an enum's member as an attribute of its class.
    "builtins": "getattr set",
    "__builtin__": "getattr set",
}


class Record:
    """Stands in for each listed class, and only keeps what the pickle hands it."""

    state: Any = None

    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if container := _CONTAINERS.get(f"{module}.{name}"):
            return container
        if name in _RECORDS.get(module, "").split():
            return type(name, (Record,), {})
        raise InputError(f"{module}.{name}")

    def persistent_load(self, _storage: object) -> None:
        """A tensor's values, which no setting needs."""


def read_pickle(file: IO[bytes], path: Path) -> Any:
    try:
        return _Unpickler(file).load()
    except InputError as error:
        raise InputError(
            f"{path} is a pickle that names {str(error)!r}, which is not among the plain classes "
            "of a Megatron checkpoint. treadle runs no code from a model's files. If you trust "
            "it, convert it to a Hugging Face folder with Megatron Bridge."
        ) from error
