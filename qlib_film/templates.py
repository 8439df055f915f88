"""The workflows and handler files that come with the package."""

import shutil
from pathlib import Path

_PACKAGE = Path(__file__).parent
# A wheel holds them inside the package, and a checkout beside it.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent


def copy_workflows(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the files that were written, and those that were skipped because the user's version differs."""
    written, skipped = [], []
    for source in sorted([*SHIPPED.glob("handlers/*.yaml"), *SHIPPED.glob("workflows/**/*.yaml")]):
        target = directory / source.relative_to(SHIPPED)
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            written.append(Path(shutil.copyfile(source, target)))
        elif target.read_bytes() != source.read_bytes():
            skipped.append(target)
    return written, skipped
