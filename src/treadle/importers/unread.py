"""Files of trainers that treadle has no importer for, which deserve to be told so."""

import re

from treadle.errors import RecipeError

_FINETUNE = (
    "`treadle finetune MODEL FILE --out DIR` needs no such file, and takes settings such as "
    "lora.rank=16 lora.base=nf4."
)
_PRETRAIN = "`treadle init` prints a recipe to start from."
_TRAINERS = {
    "axolotl": (
        "base_model datasets sequence_len sample_packing val_set_size dataset_prepared_path",
        _FINETUNE,
    ),
    "LLaMA-Factory": ("stage finetuning_type cutoff_len lora_target plot_loss", _FINETUNE),
    "litgpt": (
        "out_dir checkpoint_dir tokenizer_dir logger_name lr_warmup_steps max_iters",
        f"{_PRETRAIN} {_FINETUNE}",
    ),
    "torchtitan": (
        "dump_folder flavor hf_assets_path data_parallel_shard_degree tensor_parallel_degree",
        _PRETRAIN,
    ),
}
_FEWEST_KEYS = {"litgpt": 4}  # Some of its keys are common names.
_READ_CHARACTERS = 100_000


def refuse_unread_trainer(text: str, origin: str) -> None:
    """It looks for keys in the text, which may be YAML, JSON, TOML or a paste of them."""
    without_comments = re.sub(r"#.*", "", text[:_READ_CHARACTERS])
    keys = set(re.findall(r"\b(\w+)[\"']?[ \t]*[:=]", without_comments))
    for name, (telling, advice) in _TRAINERS.items():
        found = sorted(keys.intersection(telling.split()))
        if len(found) >= _FEWEST_KEYS.get(name, 2) and "sources" not in keys:
            raise RecipeError(
                f"{origin} is a file of {name} (it has {', '.join(found[:3])}), which treadle "
                f"does not import. {advice}"
            )
