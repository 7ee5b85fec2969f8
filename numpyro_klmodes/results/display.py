"""How every result prints, shows in a notebook and plots."""

from typing import Any


class Displayed:
    def __repr__(self) -> str:
        from ..render.text import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from ..render.html import as_html

        return as_html(self)

    def plot(self, **options: Any) -> Any:
        """Draw the result as one matplotlib figure, with the options of `klm.plots.overview`."""
        from ..plots import overview

        return overview(self, **options)
