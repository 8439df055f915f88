"""CUDA graph replay on fixed shapes. A step of these small networks is bound by kernel launches, not arithmetic."""

from collections.abc import Callable, Hashable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from qlib_film.panel.samples import Batch, Samples

# cuBLAS allocates a workspace per stream, and more streams than this add no concurrency.
_MAX_STREAMS = 8
# Batches are padded to a multiple of this size, or to the largest batch. Each padded size has its own graph.
_SIZE_STEP = 512


@cache
def _get_stream(device: torch.device, index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class GraphRunner:
    """Runs functions on one stream, with its own random generator, concurrently with runners of another `index`."""

    def __init__(self, device: torch.device, index: int) -> None:
        self.stream = _get_stream(device, index % _MAX_STREAMS)
        self.generator, self.memory_pool = torch.Generator(self.stream.device), torch.cuda.graph_pool_handle()
        self.graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def wait_for_inputs(self) -> None:
        """Order later work after all that the caller's stream has queued."""
        self.stream.wait_stream(torch.cuda.current_stream(self.stream.device))

    def wait_until_done(self) -> None:
        self.stream.synchronize()

    def run(self, key: Hashable, function: Callable[[], None]) -> None:
        """Call `function`, or replay the kernels that it launched for this `key`. It must communicate in place."""
        with torch.cuda.stream(self.stream):
            if key in self.graphs:
                self.graphs[key].replay()
            else:
                self.graphs[key] = self._call_and_capture(function)

    def _call_and_capture(self, function: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """The eager call compiles the kernels and does the work. The capture executes nothing."""
        default_generator = torch.cuda.default_generators[self.stream.device.index]
        previous_state, graph = default_generator.graphsafe_get_state(), torch.cuda.CUDAGraph()
        default_generator.graphsafe_set_state(self.generator)
        try:
            function()
            graph.capture_begin(self.memory_pool, capture_error_mode="relaxed")
            try:
                function()
            finally:
                graph.capture_end()
        finally:
            default_generator.graphsafe_set_state(previous_state)
        return graph


class PaddedBatches:
    """A sequence of batches in buffers at fixed addresses, so that a replayed graph can gather the next one."""

    def __init__(self, samples: Samples, spans: np.ndarray) -> None:
        self.samples, shape = samples, (len(spans), int(np.diff(spans).max()))
        self.indices = samples.ends.new_empty(shape)
        self.weights = torch.empty(shape, device=samples.ends.device)
        self.load_spans(spans)

    def load_spans(self, spans: np.ndarray, order: Tensor | None = None) -> None:
        """Make batch i hold the samples `order[spans[i, 0] : spans[i, 1]]`, repeated as padding."""
        device, width = self.indices.device, self.indices.shape[1]
        starts, stops = torch.from_numpy(spans).to(device).split(1, dim=1)
        columns, sizes = torch.arange(width, device=device), stops - starts
        indices = starts + columns % sizes
        self.indices.copy_(indices if order is None else order[indices])
        self.weights.copy_((columns < sizes) / sizes)
        self.padded_sizes: list[int] = np.minimum(-(-np.diff(spans)[:, 0] // _SIZE_STEP) * _SIZE_STEP, width).tolist()

    def gather_batch(self, cursor: Tensor, padded_size: int) -> Batch:
        """Return the batch whose index is in the one-element tensor `cursor`."""
        indices, weights = (table.index_select(0, cursor)[0, :padded_size] for table in (self.indices, self.weights))
        return self.samples.gather_batch(indices)._replace(weights=weights)
