"""CUDA graphs: while one is captured, values are not computed but noted, and each replay computes them."""

import torch

from . import host

_captured_work = None
"""The functions that compute the values of the graph that is being captured."""


def perform(work):
    """Call `work` now, or on each replay of the graph that is being captured."""
    if _captured_work is not None and torch.cuda.is_current_stream_capturing():
        _captured_work.append(work)
    else:
        work()


def install():
    graph = torch.cuda.CUDAGraph
    begin, end, replay = graph.capture_begin, graph.capture_end, graph.replay

    def capture_begin(self, *args, **kwargs):
        global _captured_work
        begin(self, *args, **kwargs)
        _captured_work = self.simulated_work = []

    def capture_end(self):
        global _captured_work
        _captured_work = None
        end(self)

    def replay_with_values(self):
        replay(self)
        with host.simulating(), torch.inference_mode():
            for work in self.simulated_work:
                work()

    graph.capture_begin, graph.capture_end, graph.replay = capture_begin, capture_end, replay_with_values
