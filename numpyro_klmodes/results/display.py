"""How every result prints."""


class Displayed:
    def __repr__(self) -> str:
        from ..render.text import as_text

        return as_text(self)
