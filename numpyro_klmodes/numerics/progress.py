"""The progress bar of every long stage."""

from tqdm.auto import tqdm


def progress(show: bool, description: str, unit: str, total: int | None = None) -> tqdm:
    """A bar that appears only if its stage takes a while, and clears itself afterwards."""
    return tqdm(
        desc=description, unit=f" {unit}", total=total, disable=not show, delay=1.0, leave=False
    )
