"""Finding a model by name. Nothing here imports torch or downloads weights until asked to."""

import hashlib
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.checkpoint.reader import is_checkpoint, open_checkpoint
from treadle.errors import InputError
from treadle.files import json_sha256
from treadle.formats.description import Description, Place, WeightFiles
from treadle.formats.hugging_face import config as hugging_face_config
from treadle.formats.hugging_face.config import CONFIG, GENERATION_CONFIG
from treadle.formats.hugging_face.reader import INDEX_FILE, SINGLE_FILE, HuggingFaceFiles
from treadle.formats.megatron import config as megatron
from treadle.formats.meta import config as meta
from treadle.formats.peft import config as peft
from treadle.formats.peft.reader import AdapterFiles, open_adapter
from treadle.hub import is_hub_id, snapshot
from treadle.run_folder import RunFolder
from treadle.text.tokenizer import Tokenizer, load_tokenizer

if TYPE_CHECKING:
    from treadle.model.weights import Weights

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_NARROW_TYPES = {"torch.bfloat16": "bf16", "torch.float16": "f16"}
_ADAPTER_FILES = (peft.CONFIG, "adapter_model.*", "adapters.safetensors", "lora.safetensors")
_SAMPLES, _SAMPLE_BYTES = 512, 1 << 14
_OTHER_TRAINERS = {
    "an incomplete or legacy Megatron checkpoint": (
        "latest_checkpointed_iteration.txt",
        "mp_rank_*",
    ),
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
        files, shape, corner = self.files, self.shape, (slice(0, 1),)
        if isinstance(self.files, AdapterFiles):
            files, shape = self.files.base, self.files.base_shape
        weights = files.open()
        matrices = (name for name, size in shape.tensors().items() if len(size) > 1)
        present = {str(weights.read(name, corner).dtype) for name in matrices}
        return _NARROW_TYPES.get(present.pop(), "f32") if len(present) == 1 else "f32"

    def load_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(
                f"{self.name} has no tokenizer. Put its tokenizer.json or tokenizer.model into "
                "the folder."
            )
        revision = self.revision if self.tokenizer == self.name else None  # Or an adapter's base's.
        tokenizer = load_tokenizer(self.tokenizer, revision).within(self.shape.vocab_size)
        if tokenizer.vocab_size > self.shape.vocab_size:
            raise InputError(
                f"The tokenizer of {self.name} has {tokenizer.vocab_size} tokens, and the model "
                f"only {self.shape.vocab_size}. Put the model's own tokenizer into the folder, "
                "or train the model, which grows its embedding."
            )
        return tokenizer


def find_model(name: str | Path, revision: str | None = None) -> StoredModel:
    """A run folder, a checkpoint, a Hugging Face, Meta, Megatron or PEFT folder, or a hub id."""
    name = str(name)
    if is_hub_id(name):
        return _published(name, _on_hub(name, revision))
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


def _on_hub(name: str, revision: str | None) -> Place:
    folder = snapshot(name, [CONFIG, GENERATION_CONFIG, meta.PARAMS, peft.CONFIG], revision)
    return Place(folder, hub_id=name)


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
            f"{place} holds an adapter ({', '.join(found)}). treadle applies one that lies in a "
            f"folder of its own, as {peft.CONFIG} and {peft.WEIGHTS}. For weights without the "
            "adapter, or that hold it already, name a folder without those files."
        )


def _is_adapter(place: Place) -> bool:
    """Weights beside one may or may not hold it already."""
    if not (place.folder / peft.CONFIG).exists():
        return False
    place.download(SINGLE_FILE, INDEX_FILE, *_TOKENIZER_FILES)
    return not any((place.folder / file).exists() for file in (SINGLE_FILE, INDEX_FILE))


def _adapted(name: str, place: Place) -> StoredModel:
    config = peft.read_config(place)
    named = config.base_model_name_or_path or ""
    try:
        if not named:
            raise InputError("It names none. Write the base's folder or hub id there.")
        beside = (root / named for root in (Path(), place.folder, place.folder.parent))
        folder = next((path.absolute() for path in beside if os.path.isdir(path)), None)  # noqa: PTH112
        if folder is None and not is_hub_id(named):
            raise InputError(f"There is no model at '{named}'.")
        at = Place(folder) if folder else _on_hub(named, config.revision)
        _refuse_adapter(at)
        base, (family, _) = _published(str(at), at), hugging_face_config.family_at(at)
    except InputError as error:
        raise InputError(
            f"{name} is an adapter, and needs the model that base_model_name_or_path names in its "
            f"{peft.CONFIG}. {error}"
        ) from error
    files = open_adapter(place, config, base.files, base.shape, family)
    has_tokenizer = any((place.folder / file).exists() for file in _TOKENIZER_FILES)
    tokenizer = str(place) if has_tokenizer else base.tokenizer
    return replace(
        base,
        name=name,
        shape=files.shape,
        files=files,
        tokenizer=tokenizer,
        revision=place.revision,
    )


def _published(name: str, place: Place, checkpoint: Path | None = None) -> StoredModel:
    if _is_adapter(place):
        return _adapted(name, place)
    _refuse_adapter(place)
    files: WeightFiles
    is_converted = any((place.folder / file).exists() for file in (SINGLE_FILE, INDEX_FILE))
    if not is_converted and (saved := megatron.find_checkpoint(place.folder)):
        model, files = megatron.open_checkpoint(place, saved)
        found = megatron.find_tokenizer(saved)
        tokenizer = str(found) if found else None
    elif (place.folder / CONFIG).exists():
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
        from treadle.formats.frozen_base import trained_weights  # It finds models itself.

        return trained_weights(open_checkpoint(self.path))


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
