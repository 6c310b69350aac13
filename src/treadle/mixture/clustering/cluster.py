"""`treadle mix cluster`. Each stage leaves its progress on disk, and goes on from there."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from treadle import extras, hub
from treadle.console import note
from treadle.data.data_files import DataFile
from treadle.data.inputs import file_stamps
from treadle.data.preparing.documents import Document, read_records, text_files
from treadle.data.splits import refuse_held_out_splits
from treadle.data.survey import survey
from treadle.errors import InputError
from treadle.files import atomic_file, json_sha256, read_manifest, to_json, write_json
from treadle.locks import folder_lock
from treadle.mixture.clustering import shards
from treadle.mixture.clustering.description import describe
from treadle.mixture.clustering.settings import ClusterSettings
from treadle.ownership import is_manifest, record_output, remove_output, write_output
from treadle.recipe.yaml_files import dump_yaml
from treadle.tables.formats import ReadOptions

if TYPE_CHECKING:
    from treadle.mixture.clustering.grouping import Grouping

FORMAT = 1
_MODEL_FILES = ("*.json", "*.safetensors", "*.model", "vocab.txt", "merges.txt")


@dataclass
class _Progress:
    """What `work/progress.json` holds, in the order in which the stages fill it in."""

    embedding: dict[str, Any]
    documents: int | None = None
    grouping: dict[str, Any] | None = None
    shards_written: int = 0
    sizes: dict[str, list[int]] | None = None
    """The documents and bytes of each cluster's file after `shards_written`."""

    def save(self, work: Path) -> None:
        write_json(work / "progress.json", {"format_version": FORMAT, **vars(self)})


def cluster_documents(
    inputs: Sequence[str | Path], out: Path, settings: ClusterSettings, *, regroup: bool = False
) -> dict[str, Any]:
    """Write one JSONL source for each cluster into `out`, and return `clusters.json`."""
    for module in ("sklearn", "transformers"):
        extras.require(module, extra="mix", purpose="`mix cluster`")
    found = survey(inputs, _read_options(settings), outside=out)
    refuse_held_out_splits(inputs, found.dataset_files, out)
    files = text_files(found)
    if next(_documents(files, settings), None) is None:
        raise InputError(f"{inputs[0]} holds no text.")
    work, summary = out / "work", out / "clusters.json"
    others = [path for path in (*out.glob("[!.]*"), *work.glob("[!.]*")) if path != work]
    if others and not is_manifest(work / "progress.json", FORMAT, "embedding"):
        raise InputError(f"{out} holds other files. Choose an empty folder.")
    model = _model_folder(settings.model)
    with folder_lock(out):
        progress = _resume(out, [file.path for file in files], model, settings, regroup)
        if summary.exists():
            note(f"{out} is already done.")
            return read_manifest(summary, FORMAT)
        if progress.documents is None:
            embed = _LazyEmbedder(model, settings.max_tokens)
            documents = _documents(files, settings)
            progress.documents = shards.embed_documents(
                documents, work, embed, settings.score_field
            )
            progress.save(work)
        paths = list(shards.shard_paths(work, progress.documents))
        grouping = _grouping(work, paths, progress, settings)
        counts = _write_clusters(out, _documents(files, settings), paths, grouping, progress)
        clusters = describe({name: out / f"{name}.jsonl" for name in counts}, counts)
        sources = {name: {"path": str((out / f"{name}.jsonl").absolute())} for name in counts}
        write_output(out / "sources.yaml", dump_yaml({"data": {"sources": sources}}))
        result = {
            "format_version": FORMAT,
            "documents": progress.documents,
            "pruned": progress.documents - sum(counts.values()),
            "clusters": clusters,
        }
        write_output(summary, to_json(result, indent=2) + "\n")
        return result


def _read_options(settings: ClusterSettings) -> ReadOptions:
    return ReadOptions(settings.field, settings.encoding, settings.sheet)


def _documents(files: Sequence[DataFile], settings: ClusterSettings) -> Iterator[Document]:
    documents = read_records(files, _read_options(settings))
    return (document for document in documents if document.text.strip())


def _model_folder(name: str) -> Path:
    if hub.is_hub_id(name):
        return hub.snapshot(name, _MODEL_FILES)
    if not Path(name, "config.json").is_file():
        raise InputError(f"--model: {name} is neither a hub id nor a folder with a config.json.")
    return Path(name).resolve()


class _LazyEmbedder:
    """Loads the model at its first use, which comes after the first shard has been checked."""

    def __init__(self, model: Path, max_tokens: int | None) -> None:
        self._arguments = (model, max_tokens)
        self._embed: shards.Embed | None = None

    def __call__(self, texts: list[str]) -> NDArray[np.float32]:
        from treadle.mixture.clustering.embedding import Embedder

        self._embed = self._embed or Embedder(*self._arguments)
        return self._embed(texts)


def _resume(
    out: Path, files: Sequence[Path], model: Path, settings: ClusterSettings, regroup: bool
) -> _Progress:
    work = out / "work"
    work.mkdir(exist_ok=True)
    embedding = settings.of_embedding() | {
        "input": json_sha256(file_stamps(files)),
        "--model": str(model),
    }
    progress = _Progress(embedding)
    if any(work.glob("[!.]*.safetensors")):  # Until then, nothing binds the settings.
        stored = read_manifest(work / "progress.json", FORMAT)
        progress = _Progress(**{key: stored[key] for key in vars(progress)})
    if changed := [key for key in embedding if embedding[key] != progress.embedding.get(key)]:
        raise InputError(f"{out} was embedded with another {changed[0]}. Choose another folder.")
    if progress.grouping not in (None, settings.of_grouping()):
        if not regroup:
            raise InputError(
                f"{out} was grouped with {json.dumps(progress.grouping)}. Add --regroup to replace "
                "its clusters, which keeps the embeddings, or choose another folder."
            )
        remove_output(out / "clusters.json")
        progress = _Progress(embedding, progress.documents)
    progress.save(work)
    return progress


def _grouping(
    work: Path, paths: Sequence[Path], progress: _Progress, settings: ClusterSettings
) -> "Grouping":
    from treadle.mixture.clustering.grouping import Grouping, find_grouping

    path = work / "grouping.safetensors"
    if progress.grouping is None:
        note(f"Grouping {progress.documents:,} documents.")
        grouping = find_grouping(paths, progress.documents or 0, settings)
        with atomic_file(path) as scratch:
            scratch.write_bytes(save(vars(grouping)))
        for stale in work.parent.glob("cluster-*.jsonl"):
            remove_output(stale)
        progress.grouping = settings.of_grouping()
        progress.save(work)
    return Grouping(**load_file(path))


def _write_clusters(
    out: Path,
    documents: Iterator[Document],
    paths: Sequence[Path],
    grouping: "Grouping",
    progress: _Progress,
) -> dict[str, int]:
    """Append each document to its cluster's file, and count those of the files that have any."""
    count = len(grouping.centres)
    names = [f"cluster-{number:0{len(str(count))}}" for number in range(1, count + 1)]
    sizes = progress.sizes = progress.sizes or {name: [0, 0] for name in names}
    documents = islice(documents, progress.shards_written * shards.SHARD_DOCUMENTS, None)
    with ExitStack() as stack:
        files = {name: stack.enter_context((out / f"{name}.jsonl").open("ab")) for name in names}
        for name, file in files.items():
            if file.tell() < sizes[name][1]:
                raise InputError(f"{file.name} has been cut short. Choose another folder.")
            file.truncate(sizes[name][1])  # Drops what a killed process wrote after its last word.
        for path in paths[progress.shards_written :]:
            chunk = islice(documents, shards.SHARD_DOCUMENTS)
            for (text, record, _), group in zip(chunk, grouping.assign(path), strict=True):
                if group >= 0:
                    name = names[group]
                    sizes[name][0] += 1
                    sizes[name][1] += files[name].write(_line(text, record))
            for file in files.values():
                file.flush()
                os.fsync(file.fileno())
            progress.shards_written += 1
            progress.save(out / "work")
    for name in names:
        record_output(out / f"{name}.jsonl")
    return {name: held for name, (held, _) in sizes.items() if held}


def _line(text: str, record: dict[str, Any]) -> bytes:
    """The text under `text`, wherever it came from, and the record's other fields."""
    others = {key: value for key, value in record.items() if key != "text" and value != text}
    line = json.dumps({"text": text, **others}, ensure_ascii=False, default=str)
    return line.encode(errors="replace") + b"\n"
