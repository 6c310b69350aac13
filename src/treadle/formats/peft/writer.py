"""Writing a LoRA run's adapter, and checking it in PEFT."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from treadle.architecture.families import family_of
from treadle.architecture.parameters import ParameterSpec
from treadle.checkpoint.lora import Merged
from treadle.checkpoint.manifest import BASE
from treadle.checkpoint.reader import StoredCheckpoint, open_checkpoint, tensor_key
from treadle.console import note, without_logged_warnings
from treadle.errors import InputError
from treadle.files import write_json
from treadle.formats.find import StoredModel, find_model
from treadle.formats.frozen_base import find_frozen_base, frozen_weights
from treadle.formats.hugging_face.config import family_at
from treadle.formats.hugging_face.reader import HuggingFaceFiles
from treadle.formats.hugging_face.verify import LOADING, compare_logits
from treadle.formats.hugging_face.writer import narrowed
from treadle.formats.peft import config
from treadle.formats.verification import Verification
from treadle.model.weights import WEIGHTS
from treadle.recipe.features import Lora
from treadle.run_folder import RunFolder
from treadle.text.tokenizer import Tokenizer
from treadle.transforms.frozen import adapter_specs

_MERGED = "Export it merged, with --format hf."


@dataclass(frozen=True)
class Adapter:
    checkpoint: StoredCheckpoint
    lora: Lora
    base: StoredModel

    @classmethod
    def of(cls, model: StoredModel) -> "Adapter":
        checkpoint = open_checkpoint(model.checkpoint) if model.checkpoint else None
        if checkpoint is None or checkpoint.recipe.lora is None:
            raise InputError(
                f"--format peft needs a run or checkpoint that was trained with lora, and "
                f"{model.name} has no such checkpoint. Name the run's folder, not its model/."
            )
        result = (
            None if model.is_checkpoint else RunFolder(checkpoint.path.parents[1]).read_result()
        )
        if result and result.model_step not in (None, checkpoint.step):
            raise InputError(
                f"{model.name} no longer has the checkpoint of its model, that of step "
                f"{result.model_step}. Name another checkpoint. Or: {_MERGED}"
            )
        if any(spec.is_per_expert for spec in adapter_specs(model.shape, checkpoint.recipe.lora)):
            raise InputError(
                f"{model.name} has adapters on experts, and treadle does not write those for PEFT. "
                f"{_MERGED} Or leave them out with lora.filter."
            )
        base = _base_of(checkpoint)
        grown = base.shape.model_copy(update={"vocab_size": model.shape.vocab_size})
        if not grown.computes_as(model.shape):
            raise InputError(
                f"{model.name} changes settings of its base model, such as RoPE's, and an adapter "
                f"cannot say that. {_MERGED}"
            )
        return cls(checkpoint, checkpoint.recipe.lora, base)

    @property
    def base_name(self) -> str | None:
        """None unless transformers reads the base, and under these names."""
        files = self.base.files
        if isinstance(files, HuggingFaceFiles) and family_at(files.place)[1] is None:
            return str(files.place)
        return None

    def write(self, folder: Path, tokenizer: Tokenizer) -> None:
        tensors, settings = self._factors()
        if ids := self._token_ids(tokenizer):
            tables, weights = self.checkpoint.shape.vocabulary_tables(), self._merged()
            settings["trainable_token_indices"] = {_last(table.path): ids for table in tables}
            for table in tables:
                rows = [weights.read(table.name, (slice(id_, id_ + 1),)) for id_ in ids]
                tensors[f"{table.path}.{config.ROWS}"] = torch.cat(rows)
        named = {config.PREFIX + key: narrowed(key, t, torch.float32) for key, t in tensors.items()}
        save_file(named, folder / config.WEIGHTS, {"format": "pt"})
        (folder / config.WEIGHTS).chmod(folder.stat().st_mode & 0o666)  # It ignores the umask.
        revision = self.base.revision if self.base_name else None
        settings |= {"base_model_name_or_path": self.base_name, "revision": revision}
        write_json(folder / config.CONFIG, settings)
        tokenizer.save(folder)
        if self.base_name is None:
            note(
                f"Apply it to what `treadle export {self.base.name} --format hf --type f32` writes."
            )
        if self.lora.base == "nf4":
            note("It was trained on NF4 weights. On unquantized ones, its logits differ somewhat.")

    def verify(self, folder: Path, model: StoredModel, ids: list[int]) -> Verification:
        """On the base as it is stored, which is what PEFT loads."""
        with without_logged_warnings():
            import peft
            import transformers

        outcome = Verification(f"peft {peft.__version__}")
        transformers.utils.logging.disable_progress_bar()

        def load() -> Any:
            theirs = transformers.AutoModelForCausalLM.from_pretrained(
                self.base_name or "", revision=self.base.revision or "main", **LOADING
            )
            if model.shape.vocab_size > self.base.shape.vocab_size:
                theirs.resize_token_embeddings(model.shape.vocab_size, mean_resizing=False)
            return peft.PeftModel.from_pretrained(theirs, str(folder))

        known = model.load_tokenizer().vocab_size
        compare_logits(outcome, model, self._merged(), ids, load, known)
        return outcome

    def _merged(self) -> Merged:
        return Merged(self.checkpoint, frozen_weights(self.checkpoint), is_rounded=False)

    def _factors(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Where the family stacks matrices, their factors become one pair of a greater rank."""
        shape, lora = self.checkpoint.shape, self.lora
        tensors: dict[str, Tensor] = {}
        ranks: dict[str, int] = {}
        others = set()
        family = family_of(shape, self.base.settings.get("model_type"))
        for name, specs in family.tensors(shape).items():
            if specs[0].kind != "matrices":
                continue
            module, pairs = name.rpartition(".")[0], [self._pair(spec) for spec in specs]
            inner = torch.cat([inner for inner, _ in pairs])
            if len(inner):
                ranks[module] = len(inner)
                tensors[f"{module}.{config.INNER}"] = inner
                tensors[f"{module}.{config.OUTER}"] = torch.block_diag(*(o for _, o in pairs))
            else:
                others.add(_last(module))
        targets = {module if _last(module) in others else _last(module) for module in ranks}
        greater = {module: rank for module, rank in ranks.items() if rank != lora.rank}
        return tensors, {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "r": lora.rank,
            "lora_alpha": _plain(lora.scale * lora.rank),
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": sorted(targets),
            "rank_pattern": greater,
            "alpha_pattern": {module: _plain(lora.scale * r) for module, r in greater.items()},
        }

    def _pair(self, spec: ParameterSpec) -> tuple[Tensor, Tensor]:
        """Of rank 0 for a matrix that has none."""
        inner, outer = (tensor_key(0, WEIGHTS, f.name) for f in spec.lora_factors(self.lora.rank))
        if self.checkpoint.has(inner):
            return self.checkpoint.read(inner), self.checkpoint.read(outer)
        return torch.zeros(0, spec.size[1]), torch.zeros(spec.size[0], 0)

    def _token_ids(self, tokenizer: Tokenizer) -> list[int]:
        """The trained rows, and those of new tokens, trained or not."""
        known = self.base.shape.vocab_size
        if self.checkpoint.recipe.special_tokens and self.base.tokenizer:
            known = min(known, self.base.load_tokenizer().vocab_size)
        return sorted({*self.lora.row_ids, *range(known, tokenizer.vocab_size)})


def _base_of(checkpoint: StoredCheckpoint) -> StoredModel:
    """A hub model's weights are not downloaded for this."""
    named, model = checkpoint.manifest.base, checkpoint.recipe.model
    if named:
        return (
            find_model(named.name, named.revision)
            if named.revision
            else find_frozen_base(checkpoint)
        )
    try:
        base = find_model(model.from_ or "", model.revision)
    except InputError as error:
        raise InputError(f"An adapter needs its base model. {error} Or: {_MERGED}") from error
    if model.carry.optimizer and base.checkpoint:  # The adapter came with the optimizer's state.
        return _base_of(open_checkpoint(base.checkpoint))
    began = checkpoint.manifest.fingerprints.get(BASE)
    if began and began != base.fingerprint():
        raise InputError(f"{base.name} has changed since the adapter was trained. {_MERGED}")
    return base


def _last(module: str) -> str:
    return module.rpartition(".")[2]


def _plain(number: float) -> float:
    rounded = round(number, 9)
    return int(rounded) if rounded.is_integer() else rounded
