"""The leading directions of a stream of inputs, in memory linear in their width."""

import torch
from torch import Tensor

_MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 512, 4096
_OVERSAMPLING = 1.25


class Sketch:
    """A few rows whose second moment is the leading part of that of all the unit vectors added so far."""

    def __init__(self, direction_count: int, generator: torch.Generator) -> None:
        self.direction_count, self.generator, self.row_count = direction_count, generator, 0
        self._compressed_blocks: list[Tensor] = []  # at most one
        self._pending_blocks: list[Tensor] = []

    def add_rows(self, rows: Tensor) -> None:
        """Add unit vectors, of shape (row_count, in_features)."""
        self.row_count += len(rows)
        for block in rows.split(_MAX_BLOCK_ROWS):
            self._pending_blocks.append(block.half())  # precise enough for unit vectors
            if sum(map(len, self._pending_blocks)) >= _MIN_BLOCK_ROWS:
                self._compress_blocks()

    def compute_directions(self) -> Tensor:
        """Return orthogonal rows whose squared norms are the directions' energies, relative to an average one's."""
        if self._pending_blocks:
            self._compress_blocks()
        (rows,) = self._compressed_blocks
        return rows[: self.direction_count] * (rows.shape[1] / self.row_count) ** 0.5

    def _compress_blocks(self) -> None:
        rows = torch.cat([*self._compressed_blocks, *self._pending_blocks]).float()
        kept_count = round(self.direction_count * _OVERSAMPLING)
        self._compressed_blocks = [compute_leading_directions(rows, kept_count, self.generator)]
        self._pending_blocks = []


def compute_leading_directions(rows: Tensor, direction_count: int, generator: torch.Generator) -> Tensor:
    """Return orthogonal rows, longest first, that have the leading part of the second moment of `rows`.

    This is subspace iteration. `torch.svd_lowrank` would draw from the global random generator.
    """
    basis = torch.randn(rows.shape[1], min(direction_count, *rows.shape), generator=generator).to(rows.device)
    for matrix in (rows, rows.T, rows, rows.T, rows):
        basis = torch.linalg.qr(matrix @ basis).Q
    projected = basis.T @ rows
    gram = projected.cpu().double() @ projected.cpu().double().T
    directions = torch.linalg.eigh(gram).eigenvectors.flip(1).T.to(projected) @ projected
    return torch.cat([directions, directions.new_zeros(direction_count - len(directions), directions.shape[1])])
