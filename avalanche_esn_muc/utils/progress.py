"""Progress bars for loops that Avalanche's loggers do not cover."""

from collections.abc import Iterable

from tqdm import tqdm

from avalanche_esn_muc.utils import distributed


def track_progress[T](items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Iterate over `items`, showing a progress bar on standard error of rank 0 after two seconds."""
    bar: Iterable[T] = tqdm(
        items, description, total, leave=False, delay=2, mininterval=1, disable=not distributed.is_main()
    )
    return bar
