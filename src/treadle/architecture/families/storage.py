"""How a family's files lay out the parameters of the table."""

from dataclasses import dataclass

from treadle.architecture.parameters import ParameterSpec


@dataclass(frozen=True)
class Stacking:
    """One tensor of a file: the rows of some parameters, one's after the other's."""

    specs: tuple[ParameterSpec, ...]
    expert: int | None = None
    """If given, it holds only that expert's."""
    is_interleaved: bool = False
    """Instead the rows alternate, and they are the tensor's last dimension."""

    @property
    def row_dim(self) -> int:
        """In the parameters."""
        return int(self.specs[0].is_per_expert)

    @property
    def size(self) -> tuple[int, ...]:
        first, dim = self.specs[0].size, self.row_dim
        experts = first[:dim] if self.expert is None else ()
        rows, columns = sum(spec.size[dim] for spec in self.specs), first[dim + 1 :]
        return (*experts, *columns, rows) if self.is_interleaved else (*experts, rows, *columns)

    def rows_of(self, spec: ParameterSpec) -> slice:
        number = self.specs.index(spec)
        if self.is_interleaved:
            return slice(number, None, len(self.specs))
        start = sum(earlier.size[self.row_dim] for earlier in self.specs[:number])
        return slice(start, start + spec.size[self.row_dim])
