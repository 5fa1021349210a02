"""The one way in which onnxruntime is started."""

from __future__ import annotations

from collections.abc import Sequence

import onnxruntime as ort

OPTIMIZATION_LEVELS = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}


def open_session(
    model: bytes | str,
    optimization: str = "none",
    threads: int = 0,
    providers: Sequence[str] = ("CPUExecutionProvider",),
    once: bool = False,
) -> ort.InferenceSession:
    """A quiet session. Optimizations are off by default, because they fold too and so hide or cause errors.

    `once` skips the preparation that only pays over many runs.
    """
    ort.set_default_logger_severity(4)
    options = ort.SessionOptions()
    options.graph_optimization_level = OPTIMIZATION_LEVELS[optimization]
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # sessions take turns
    if once:
        options.enable_mem_pattern = options.enable_mem_reuse = options.enable_cpu_mem_arena = False
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # the file's, so that a probe runs early
        options.add_session_config_entry("session.disable_prepacking", "1")
    return ort.InferenceSession(model, options, providers=list(providers), enable_fallback=False)
