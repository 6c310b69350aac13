"""Finding a model by name. Nothing here imports torch or downloads weights until asked to."""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.checkpoint.reader import is_checkpoint, open_checkpoint
from treadle.errors import InputError
from treadle.files import json_sha256
from treadle.formats.description import Description, Place, WeightFiles
from treadle.formats.hugging_face import config as hugging_face_config
from treadle.formats.hugging_face.config import CONFIG, GENERATION_CONFIG
from treadle.formats.hugging_face.reader import HuggingFaceFiles
from treadle.formats.meta import config as meta
from treadle.hub import is_hub_id, snapshot
from treadle.run_folder import RunFolder
from treadle.text.tokenizer import Tokenizer, load_tokenizer

if TYPE_CHECKING:
    from treadle.model.weights import Weights

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_NARROW_TYPES = {"torch.bfloat16": "bf16", "torch.float16": "f16"}
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_FILES = (_ADAPTER_CONFIG, "adapter_model.*", "adapters.safetensors", "lora.safetensors")
_SAMPLES, _SAMPLE_BYTES = 512, 1 << 14
_OTHER_TRAINERS = {
    "a Megatron checkpoint": ("latest_checkpointed_iteration.txt", "mp_rank_*"),
    "a PyTorch distributed checkpoint": (".metadata", "*.distcp"),
    "an OLMo checkpoint": ("model.pt", "rank0.pt"),
}


@dataclass(frozen=True, kw_only=True)
class StoredModel(Description):
    name: str
    files: WeightFiles
    tokenizer: str | None
    """A name for `load_tokenizer`, to be passed together with `revision`."""
    revision: str | None = None
    """The commit of a hub model."""
    checkpoint: Path | None = None
    """The treadle checkpoint that was named. For a run: `model/`'s if kept, else the newest."""

    def fetch(self) -> list[Path]:
        """The weights' files, downloaded if need be."""
        return self.files.fetch()

    @property
    def is_checkpoint(self) -> bool:
        """Whether the weights are read from `checkpoint`."""
        return isinstance(self.files, _CheckpointFiles)

    def fingerprint(self) -> str:
        """What the weights are, wherever they lie. Large files are sampled."""
        if self.is_checkpoint and self.checkpoint:
            listed = open_checkpoint(self.checkpoint).manifest.files
            return json_sha256(
                [asdict(listed[name]) for name in sorted(listed) if "safetensors" in name]
            )
        return json_sha256([_sampled_sha256(file) for file in self.fetch()])

    def weights(self, rank: int = 0, ranks: int = 1) -> "Weights":
        """The tensors, each checked to be there and of the right size.

        Ranks that all call this share the work of a checkpoint's checksums.
        """
        if self.is_checkpoint and self.checkpoint:
            open_checkpoint(self.checkpoint).verify(rank, ranks)
        return self.files.open()

    def float_type(self) -> str:
        """`bf16`, `f16` or `f32`: the matrices' type, or the one that training began with."""
        if self.base_type or self.checkpoint:
            return self.base_type or "f32"
        weights, corner = self.weights(), (slice(0, 1),)
        matrices = (name for name, size in self.shape.tensors().items() if len(size) > 1)
        present = {str(weights.read(name, corner).dtype) for name in matrices}
        return _NARROW_TYPES.get(present.pop(), "f32") if len(present) == 1 else "f32"

    def load_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(
                f"{self.name} has no tokenizer. Put its tokenizer.json or tokenizer.model into "
                "the folder."
            )
        tokenizer = load_tokenizer(self.tokenizer, self.revision).within(self.shape.vocab_size)
        if tokenizer.vocab_size > self.shape.vocab_size:
            raise InputError(
                f"The tokenizer of {self.name} has {tokenizer.vocab_size} tokens, and the model "
                f"only {self.shape.vocab_size}. Put the model's own tokenizer into the folder, "
                "or train the model, which grows its embedding."
            )
        return tokenizer


def find_model(name: str | Path, revision: str | None = None) -> StoredModel:
    """A run folder, a checkpoint, a Hugging Face or Meta folder, or a hub id."""
    name = str(name)
    if is_hub_id(name):
        folder = snapshot(name, [CONFIG, GENERATION_CONFIG, meta.PARAMS, _ADAPTER_CONFIG], revision)
        return _published(name, Place(folder, hub_id=name))
    path = Path(name).expanduser().absolute()
    if not name or not path.is_dir():
        raise InputError(_not_a_folder(name, path))
    if revision is not None:
        raise InputError(f"{name} is a local folder, and a revision applies only to a hub id.")
    run = RunFolder(path)
    if is_checkpoint(path):
        return _from_checkpoint(name, path)
    if not (path / CONFIG).exists() and (run.recipe.exists() or run.result.exists()):
        return _from_run(name, run)
    return _published(name, Place(path))


def _sampled_sha256(path: Path) -> str:
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _not_a_folder(name: str, path: Path) -> str:
    if path.is_file():
        return f"{name} is a file. Name a model's folder, which holds its settings and weights."
    if steps := RunFolder(path.parent.parent).checkpoint_steps():
        return f"There is no {name}. The run has checkpoints at steps {', '.join(map(str, steps))}."
    return (
        f"There is no model at '{name}'. Name a run folder, a checkpoint, a Hugging Face or Meta "
        "folder, or a hub id such as HuggingFaceTB/SmolLM2-135M."
    )


def _not_a_model(name: str, folder: Path) -> str:
    for kind, patterns in _OTHER_TRAINERS.items():
        if any(any(folder.glob(pattern)) for pattern in patterns):
            return (
                f"{name} is {kind}, which treadle does not read. Name a Hugging Face "
                "folder; docs/importing.md says how to convert it."
            )
    return (
        f"{name} is not a model: it has no {CONFIG} or {meta.PARAMS}, and is neither a treadle "
        "run nor a complete checkpoint. Name the folder that holds one of these."
    )


def _refuse_adapter(place: Place) -> None:
    """transformers would apply it, so the weights alone are another model."""
    if found := [file.name for pattern in _ADAPTER_FILES for file in place.folder.glob(pattern)]:
        raise InputError(
            f"{place} holds an adapter ({', '.join(found)}), which treadle does not apply. Merge "
            "it with PEFT's merge_and_unload() and save that into a new folder. For the weights "
            "without the adapter, or if they hold it already, name a folder without those files."
        )


def _published(name: str, place: Place, checkpoint: Path | None = None) -> StoredModel:
    _refuse_adapter(place)
    files: WeightFiles
    if (place.folder / CONFIG).exists():
        model = hugging_face_config.describe(place)
        files = HuggingFaceFiles(place, model.shape)
        has_tokenizer = any((place.folder / file).exists() for file in _TOKENIZER_FILES)
        tokenizer = str(place) if place.hub_id or has_tokenizer else None
    elif (place.folder / meta.PARAMS).exists():
        model = meta.describe(place)
        files = meta.MetaFiles(place, model.shape)
        found = meta.find_tokenizer(place)
        tokenizer = place.hub_id or (str(found) if found else None)
    else:
        raise InputError(_not_a_model(name, place.folder))
    return StoredModel(
        **vars(model),
        name=name,
        files=files,
        tokenizer=tokenizer,
        revision=place.revision,
        checkpoint=checkpoint,
    )


def _from_run(name: str, run: RunFolder) -> StoredModel:
    """The final model, unless the run has gone on since that was written."""
    steps = run.checkpoint_steps()
    result = run.read_result()
    step = result.model_step if result and result.model_step in steps else max(steps, default=None)
    checkpoint = None if step is None else run.checkpoint(step)
    finished = result is not None and result.status == "finished"
    if run.model.is_dir() and (finished or checkpoint is None):
        return _published(name, Place(run.model), checkpoint)
    if checkpoint is None:
        raise InputError(f"The run {name} has saved no weights yet. Train it up to a checkpoint.")
    return _from_checkpoint(name, checkpoint)


@dataclass(frozen=True)
class _CheckpointFiles:
    path: Path

    def fetch(self) -> list[Path]:
        return sorted(self.path.glob("*.safetensors"))

    def open(self) -> "Weights":
        return open_checkpoint(self.path).model_weights()


def _from_checkpoint(name: str, path: Path) -> StoredModel:
    checkpoint = open_checkpoint(path)
    if block := checkpoint.shape.block:
        block.require_plugin(checkpoint.recipe.plugins.get(f"block/{block.name}"))
    return StoredModel(
        shape=checkpoint.shape,
        **checkpoint.traits,
        name=name,
        files=_CheckpointFiles(path),
        tokenizer=str(path / "tokenizer"),
        checkpoint=path,
    )
