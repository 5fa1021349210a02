"""Results as one HTML page, which has no script and fetches nothing."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from onnxrep.graph.write import require_writable
from onnxrep.options import StrPath
from onnxrep.present.page.costs import write_inspect_page
from onnxrep.present.page.curves import write_eval_page
from onnxrep.present.page.markup import require_page_or_nothing
from onnxrep.present.page.rewrites import write_fuse_page

__all__ = ["require_page_path", "write_eval_page", "write_fuse_page", "write_inspect_page"]


def require_page_path(path: StrPath, models: Iterable[StrPath], others: Iterable[StrPath | None] = ()) -> None:
    """Fail before the work if the page cannot be written, or would overwrite one of these, or what is not our page."""
    require_writable(path, [Path(each) for each in (*models, *others) if each])
    require_page_or_nothing(Path(path))
