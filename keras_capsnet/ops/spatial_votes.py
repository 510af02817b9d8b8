"""Votes of children on a 2D grid, each of which also predicts the coordinates of its parent's center."""

import functools

import numpy as np
from keras import ops

from keras_capsnet.ops.backend import Tensor, get_dtype
from keras_capsnet.ops.votes import ElementwiseVotes, Votes

_EPSILON = 1e-12
# Damps the predicted offsets of a child whose squared length is below this value, because its direction is unreliable.
_DIRECTION_EPSILON = 0.01
# Smooths the Hough accumulator, so that votes that straddle two cells count almost as much as votes within one.
_SMOOTHING_KERNEL = np.outer([0.7, 1, 0.7], [0.7, 1, 0.7])


class SpatialVotes(Votes):
    """`Votes` of children on a 2D grid, with a predicted center for each pair of child and parent.

    Children of the same type share their transforms. The child axis is ordered by type, then by position.

    Args:
        children: Child capsules of shape `(batch, type, position, d)`.
        transforms: Transformation matrices of shape `(type, parent, D, d)`.
        offset_transforms: Matrices of shape `(type, parent, 2, d)` that map a child's direction to the offset from the
            child to the parent's center.
        coordinates: The (x, y) coordinates of the grid positions, of shape `(2, position)`: a NumPy array from
            `steerable.compute_grid_coordinates`.
    """

    def __init__(self, children: Tensor, transforms: Tensor, offset_transforms: Tensor, coordinates: Tensor) -> None:
        self._children_by_type, self.transforms, self.bias = children, transforms, None
        self._offset_transforms = offset_transforms
        self._num_types, self.num_parents, self.parent_dim, self.child_dim = transforms.shape
        self._coordinates = ops.convert_to_tensor(coordinates, get_dtype(children))
        self._grid_extent = np.ptp(coordinates, axis=1)  # (width - 1, height - 1)
        self._num_positions = children.shape[2]
        self.num_children = self._num_types * self._num_positions

    @functools.cached_property
    def children(self) -> Tensor:  # type: ignore[override]
        return ops.transpose(ops.reshape(self._children_by_type, (-1, self.num_children, self.child_dim)), (2, 1, 0))

    @functools.cached_property
    def _transforms_by_parent(self) -> Tensor:
        return ops.reshape(ops.transpose(self.transforms, (1, 2, 0, 3)), (self.num_parents, self.parent_dim, -1))

    def total(self) -> Tensor:
        return self.weighted_sum(self.even_couplings(1))

    def weighted_sum(self, couplings: Tensor) -> Tensor:
        couplings = ops.reshape(couplings, (self.num_parents, self._num_types, self._num_positions, -1))
        sums = ops.transpose(couplings, (3, 1, 0, 2)) @ self._children_by_type  # (batch, type, parent, d)
        sums = ops.reshape(ops.transpose(sums, (2, 1, 3, 0)), (self.num_parents, self._num_types * self.child_dim, -1))
        return self._transforms_by_parent @ sums

    def agreement(self, parents: Tensor) -> Tensor:
        projected_parents = ops.swapaxes(self._transforms_by_parent, 1, 2) @ parents
        projected_parents = ops.reshape(projected_parents, (self.num_parents, self._num_types, self.child_dim, -1))
        products = self._children_by_type @ ops.transpose(projected_parents, (3, 1, 2, 0))
        return ops.transpose(ops.reshape(products, (-1, self.num_children, self.num_parents)), (2, 1, 0))

    def _apply_transforms(self, transforms: Tensor, children: Tensor) -> Tensor:
        """Apply `transforms` (type, parent, k, d) to `children` (d, child, batch), giving (parent, k, child, batch)."""
        output_dim = transforms.shape[2]
        children = ops.transpose(ops.reshape(children, (self.child_dim, self._num_types, -1)), (1, 0, 2))
        outputs = ops.reshape(transforms, (self._num_types, -1, self.child_dim)) @ children
        return ops.reshape(ops.transpose(outputs, (1, 0, 2)), (self.num_parents, output_dim, self.num_children, -1))

    def tensor(self) -> Tensor:
        return self._apply_transforms(self.transforms, self.children)

    @functools.cached_property
    def _elementwise_votes(self) -> Votes:
        return ElementwiseVotes(self.children, self.transforms[0], None, self.tensor())

    @functools.cached_property
    def squared_lengths(self) -> Tensor:
        """The squared length of each child, of shape `(child, batch)`."""
        return ops.sum(ops.square(self.children), axis=0)

    @functools.cached_property
    def predicted_centers(self) -> Tensor:
        """Each child's prediction of each parent's center, of shape `(parent, 2, child, batch)`."""
        directions = self.children * ops.rsqrt(self.squared_lengths + _DIRECTION_EPSILON)
        offsets = self._apply_transforms(self._offset_transforms, directions)
        return offsets + ops.expand_dims(ops.tile(self._coordinates, (1, self._num_types)), -1)

    def compute_centers(self, couplings: Tensor) -> Tensor:
        """Average the predicted centers, weighting each child by its coupling and its squared length.

        Args:
            couplings: Coupling coefficients of shape `(parent, child, batch)`.

        Returns:
            The parents' centers, of shape `(parent, 2, batch)`.
        """
        weights = ops.expand_dims(couplings * self.squared_lengths, 1)
        return ops.sum(weights * self.predicted_centers, axis=2) / (ops.sum(weights, axis=2) + _EPSILON)

    def find_peaks(self) -> Tensor:
        """Locate each parent by a generalized Hough transform, in time and memory linear in the number of children.

        Each vote is added to the grid cell that contains its predicted center. The votes are summed as vectors, so a
        sum is long only where children agree on both the center and the pose. No gradient flows through the result.

        Returns:
            The coordinates of the cell with the longest smoothed sum, of shape `(parent, 2, batch)`.
        """
        kernel = np.tile(_SMOOTHING_KERNEL[..., None, None], (1, 1, self.parent_dim, 1))
        kernel = ops.convert_to_tensor(kernel, get_dtype(self._coordinates))
        sums = ops.depthwise_conv(self._accumulate_votes(), kernel, padding="same", data_format="channels_last")
        squared_lengths = ops.reshape(ops.sum(ops.square(sums), axis=-1), (-1, self.num_parents, self._num_positions))
        # `ops.argmax` has no LiteRT or ONNX conversion. A tie selects the last cell.
        is_peak = ops.cast(squared_lengths >= ops.max(squared_lengths, axis=2, keepdims=True), "int32")
        peak_indices = ops.max(is_peak * ops.arange(self._num_positions, dtype="int32"), axis=2)
        return ops.transpose(ops.take(ops.transpose(self._coordinates), peak_indices, axis=0), (1, 2, 0))

    def _accumulate_votes(self) -> Tensor:
        """Return the Hough accumulator (batch × parent, height, width, D). Centers outside the grid are clipped."""
        max_column, max_row = map(int, self._grid_extent)
        x, y = ops.unstack(ops.transpose(ops.stop_gradient(self.predicted_centers), (1, 3, 2, 0)), 2)
        rows = ops.clip(ops.cast(max_row / 2 + 0.5 - y, "int32"), 0, max_row)  # (batch, child, parent)
        columns = ops.clip(ops.cast(max_column / 2 + 0.5 + x, "int32"), 0, max_column)
        map_count = ops.shape(rows)[0] * self.num_parents
        map_indices = ops.reshape(ops.arange(map_count, dtype="int32"), (-1, 1, self.num_parents))
        indices = map_indices * self._num_positions + rows * (max_column + 1) + columns
        transforms = ops.swapaxes(ops.reshape(self.transforms, (self._num_types, -1, self.child_dim)), 1, 2)
        votes = ops.reshape(ops.stop_gradient(self._children_by_type @ transforms), (-1, self.parent_dim))
        sums = ops.segment_sum(votes, ops.reshape(indices, (-1,)), map_count * self._num_positions)
        return ops.reshape(sums, (-1, max_row + 1, max_column + 1, self.parent_dim))

    def compute_squared_residuals(self, centers: Tensor) -> Tensor:
        """Compute the squared distance from each parent's center to each child's prediction of it.

        Args:
            centers: The parents' centers, of shape `(parent, 2, batch)`.

        Returns:
            A tensor of shape `(parent, child, batch)`.
        """
        return ops.sum(ops.square(self.predicted_centers - ops.expand_dims(centers, 2)), axis=1)
