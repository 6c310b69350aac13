import struct
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from support.corpora import BYTES, corpus_of, ids_of, numbered, prepare, write_jsonl
from support.megatron import indexed_dataset
from treadle.data.corpus import prepared_tokenizer
from treadle.data.preparing.shard_writer import Encoder
from treadle.data.tokens.megatron import Index, write_index
from treadle.errors import InputError
from treadle.recipe.schema import Recipe
from treadle.text.bpe import learn_bpe
from treadle.text.tokenizer import Tokenizer

IDS = np.random.default_rng(0).integers(1, 256, 1000)


def all_ids(source, **keys):
    return ids_of(corpus_of({"a": source}, validation_fraction=0, **keys).sources["a"])


def write_pair(prefix, documents):
    np.concatenate(documents).astype("<u2").tofile(f"{prefix}.bin")
    write_index(Path(f"{prefix}.idx"), [len(ids) for ids in documents], np.dtype("<u2"))
    return prefix


@pytest.fixture(scope="module")
def megatron():
    with indexed_dataset() as module:
        yield module


@pytest.mark.parametrize(("eos_id", "dtype"), [(65_535, np.uint16), (65_536, np.int32)])
def test_megatron_reads_what_we_write(eos_id, dtype, megatron, tmp_path):
    texts = [*numbered(50), "long " * 10_000]
    prepare([write_jsonl(tmp_path / "a.jsonl", texts)], BYTES, tmp_path / "o", eos_id=eos_id)
    theirs = megatron.IndexedDataset(str(tmp_path / "o" / "shard-00000-00000"))
    expected = [[*text.encode(), eos_id] for text in texts]
    assert [theirs[at].tolist() for at in range(len(theirs))] == expected
    assert theirs.document_indices.tolist() == list(range(len(texts) + 1))
    assert theirs[0].dtype == dtype
    assert all_ids(tmp_path / "o", eos_id=eos_id) == np.concatenate(expected).tolist()


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_we_read_what_megatron_writes(dtype, megatron, tmp_path):
    builder = megatron.IndexedDatasetBuilder(str(tmp_path / "a.bin"), dtype=dtype)
    for start in range(0, 1000, 10):  # Documents of two sequences each, and without EOS.
        builder.add_document(IDS[start : start + 10], [4, 6])
    builder.finalize(str(tmp_path / "a.idx"))
    for name in ("a", "a.bin", "a.idx", "."):
        assert all_ids(tmp_path / name) == IDS.tolist()
    assert all_ids({"path": tmp_path, "limit": 7}) == IDS[:70].tolist()
    masked = corpus_of(tmp_path, document_masking=True).sources["a"]
    assert masked.row(1).starts.tolist() == [8, 18, 28]


def test_a_large_vocabulary_gets_32_bits_without_being_asked(tmp_path):
    """Seen in other trainers: ids wrap at 16 bits, and offsets at 32."""
    vocab = {f"w{number}_": number for number in range(65_537)}
    wide = Tokenizer(tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "w0_")), eos_id=0)
    assert Encoder.of(wide).dtype.itemsize == 4
    assert all_ids(write_jsonl(tmp_path / "a.jsonl", ["w65536_"]), tokenizer=wide)[0] == 65_536


def test_the_tail_of_a_5_gb_file_is_read(tmp_path):
    """Seen in other trainers: ids wrap at 16 bits, and offsets at 32."""
    lengths = [2**30, 2**30, 2**29, 33]
    with (tmp_path / "a.bin").open("wb") as file:
        file.seek(2 * sum(lengths[:-1]))
        file.write(IDS[:33].astype("<u2"))
    write_index(tmp_path / "a.idx", lengths, np.dtype("<u2"))
    source = corpus_of(tmp_path, validation_fraction=0, document_masking=True).sources["a"]
    assert source.row(len(source) - 1).targets.tolist() == IDS[1:33].tolist()
    assert Index.open(tmp_path / "a.idx").document_start(3) == sum(lengths[:-1])


def test_npy_files_read_alike_with_and_without_a_header(tmp_path, cli):
    IDS.astype("<u2").tofile(tmp_path / "bare.npy")
    IDS.astype("<u4").tofile(tmp_path / "wide.npy")
    IDS.astype("<u2").tofile(tmp_path / "other.tokens")
    np.save(tmp_path / "real.npy", IDS.reshape(10, 100))
    for source in (
        tmp_path / "bare.npy",
        tmp_path / "real.npy",
        {"path": tmp_path / "wide.npy", "dtype": "uint32"},
        {"path": tmp_path / "other.tokens", "kind": "tokens"},
    ):
        assert all_ids(source) == IDS.tolist()
    with pytest.raises(InputError, match="Give the source's `dtype`"):
        all_ids(tmp_path / "wide.npy")
    assert cli("inspect", tmp_path / "bare.npy", "--json").json["samples"] == [IDS.tolist()]


def test_an_eos_beyond_the_tokenizer_ends_documents_in_bare_files(tmp_path):
    np.array([1, 2, 300, 3, 300, 4, 5], "<u2").tofile(tmp_path / "a.npy")
    source = corpus_of(tmp_path, eos_id=300, document_masking=True).sources["a"]
    assert source.row(0).starts.tolist() == [3, 5]
    with pytest.raises(InputError, match="vocab_size must exceed"):
        corpus_of(tmp_path, eos_id=300, vocab_size=300)


def test_ids_beyond_the_vocabulary_are_refused(tmp_path):
    np.append(IDS, 999).astype("<u2").tofile(tmp_path / "a.npy")
    with pytest.raises(InputError, match=r"sources.a: .*a.npy holds the id 999 \(token 1,000\)"):
        corpus_of(tmp_path)
    assert all_ids(tmp_path, vocab_size=1000)[-1] == 999


def test_prepared_files_know_their_tokenizer(tmp_path):
    other = learn_bpe(numbered(20), 270)
    prepare([write_jsonl(tmp_path / "a.jsonl", numbered(20))], other, tmp_path / "o")
    model = {"width": 32, "layers": 1, "heads": 2}
    for path in (tmp_path / "o", tmp_path / "o" / "*.bin"):
        recipe = Recipe.from_dict({"model": model, "data": {"sources": {"a": path}}})
        assert prepared_tokenizer(recipe) == str(tmp_path / "o" / "tokenizer")
        with pytest.raises(InputError, match="prepared with another tokenizer"):
            corpus_of(path, vocab_size=1000)


def test_one_changed_token_changes_the_fingerprint(tmp_path):
    before = corpus_of(write_pair(tmp_path / "a", [IDS])).sources["a"].fingerprint
    assert corpus_of(write_pair(tmp_path / "copy", [IDS])).sources["a"].fingerprint == before
    changed = np.where(np.arange(1000) == 400, 0, IDS)
    assert corpus_of(write_pair(tmp_path / "a", [changed])).sources["a"].fingerprint != before


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("a.bin", lambda content: content[:-2], "cut short"),
        ("a.idx", lambda content: content[:-8], "cut short"),
        ("a.idx", lambda content: b"nonsense", "not a Megatron index"),
        ("a.idx", lambda c: c[:18] + struct.pack("<Q", 2**62) + c[26:], "cut short"),
    ],
)
def test_damaged_pairs_are_named(name, damage, message, tmp_path):
    write_pair(tmp_path / "a", [IDS])
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(InputError, match=f"{name} is {message}"):
        corpus_of(tmp_path)


def test_an_array_of_objects_is_not_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}, {}]), allow_pickle=True)
    with pytest.raises(InputError, match="Save whole numbers"):
        corpus_of(tmp_path)
