"""Writes api.md from the docstrings: `python docs/make_api.py`."""

import enum
import inspect
from functools import partial
from pathlib import Path

import numpyro_klmodes as klm

HEADER = """# API

Generated from the docstrings by `python docs/make_api.py`. For `klm.plots` see [Plots](plots.md),
and for `klm.theory` see [Divergences](divergences.md).
"""
CALLED = klm.AutoGaussianMixture, klm.AutoHierarchical, klm.Tolerances


def call_of(name, function):
    parts = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        default = "" if parameter.default is parameter.empty else f"={shown(parameter.default)}"
        parts.append(parameter.name + default)
    return f"{name}({', '.join(parts)})"


def shown(default):
    if isinstance(default, tuple):
        return f"({', '.join(map(shown, default))})"
    if isinstance(default, partial):
        given = ", ".join(f"{name}={value!r}" for name, value in default.keywords.items())
        return f"{default.func.__name__}({given})"
    return getattr(default, "__name__", repr(default))


def entry(name, item):
    is_called = inspect.isfunction(item) or item in CALLED
    lines = [call_of(name, item), ""] if is_called else []
    lines.append(" | ".join(item) if isinstance(item, enum.EnumType) else inspect.getdoc(item))
    if inspect.isclass(item) and not is_called:
        members = {n: m for n, m in vars(item).items() if not n.startswith("_")}
        described = {n: m for n, m in members.items() if hasattr(m, "__get__") and m.__doc__}
        lines += [
            f"\n.{n}\n    {inspect.getdoc(m)}"
            for n, m in described.items()
            if not isinstance(item, enum.EnumType)
        ]
    return f"\n## `{name}`\n\n```text\n" + "\n".join(lines) + "\n```\n"


def page():
    items = {name: getattr(klm, name) for name in klm.__all__ if name != "models"}
    ordered = sorted(items.items(), key=lambda item: not inspect.isfunction(item[1]))
    models = [(f"models.{name}", getattr(klm.models, name)) for name in klm.models.__all__]
    return HEADER + "".join(entry(name, item) for name, item in [*ordered, *models])


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), "utf-8")
