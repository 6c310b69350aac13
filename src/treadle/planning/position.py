"""The stream that a run reads, and where in it the run stands. Nothing here imports torch."""

from treadle.checkpoint.reader import StoredCheckpoint
from treadle.data.order.shuffle import window_extents
from treadle.data.order.stages import Reading, Stages
from treadle.data.order.stream import Stream
from treadle.planning.preflight import ResolvedRun


def rows_of(checkpoint: StoredCheckpoint, step: int) -> range:
    """The numbers of the rows that a checkpoint's run reads at `step`."""
    manifest = checkpoint.manifest
    return Stages(checkpoint.recipe, manifest.steps).rows(step, manifest.state.row_offset)


def open_stream(
    prepared: ResolvedRun, step: int, reader: StoredCheckpoint | None
) -> tuple[Stream, int]:
    """The stream for the steps after `step`, which goes on after `reader`, and its row offset."""
    recipe, corpus, stages = prepared.recipe, prepared.corpus, prepared.timeline.stages

    def shares(reading: Reading) -> dict[str, float]:
        return corpus.shares(recipe.data, reading.weights, reading.seq_len)

    def length(reading: Reading) -> int | None:
        return None if reading.seq_len == recipe.data.seq_len else reading.seq_len

    row = rows_of(reader, reader.step).stop if reader else 0
    offset = row - stages.rows(step + 1).start
    current, *later = stages.readings[stages.number(step + 1) :]
    stream = Stream(
        corpus.sources,
        shares(current),
        recipe.seed,
        reader.manifest.stream if reader else None,
        row,
        seq_len=length(current),
        window=window_extents(len(corpus.sources)) if recipe.defaults == 1 else None,
    )
    for reading in later:
        first_row = stages.rows(reading.first_step, offset).start
        stream.change(first_row, shares(reading), length(reading))
    return stream, offset
