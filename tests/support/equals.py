"""One rank of a job whose other ranks are not there."""

from treadle.parallel.world import World


class AmongEquals(World):
    def gather_counts(self, counts):
        return [list(counts)] * self.size
