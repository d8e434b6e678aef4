"""Write reference.md from the docstrings of the public names: `python docs/make_reference.py`."""

import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import BaseModel

PUBLIC = {
    "fedstas_dp": None,
    "fedstas_dp.selection": None,
    "fedstas_dp.sweep": None,
    "fedstas_dp.empirical": None,
    "fedstas_dp.backends": None,
    "fedstas_dp.models": ["build_model", "resolve_loss"],
    "fedstas_dp.features": ["build_features"],
    "fedstas_dp.data.encoding": ["Encoding"],
    "fedstas_dp.data.load": ["load"],
    "fedstas_dp.data.records": ["from_clients"],
    "fedstas_dp.config.files": ["parse_setting"],
    "fedstas_dp.cli": ["main"],
    "privacy": None,
    "privacy.tradeoff": ["TradeOff", "of_costs", "of_gate"],
    "privacy.empirical": None,
    "privacy.opacus_bridge": ["attach_budget", "declare_public"],
}
"""Each public module, with the names to list if they are not its `__all__`."""

_HEAD = """# API reference

This page is built from the docstrings by `python docs/make_reference.py`. Other modules are
internal, and can change between releases.
"""
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n((?:    .*\n?)+)", re.M)


def page() -> str:
    """The whole reference, as Markdown."""
    parts = [_HEAD]
    for name, listed in PUBLIC.items():
        module = import_module(name)
        parts.append(f"## `{name}`\n\n{_text(module)}\n")
        for key in listed or module.__all__:
            value = getattr(module, key)
            if inspect.isfunction(value) or inspect.isclass(value):
                parts.append(f"### `{key}{_signature(value)}`\n\n{_text(value)}\n")
                if methods := "\n".join(_methods(value)):
                    parts.append(f"{methods}\n")
    return "\n".join(parts)


def _text(value: Any) -> str:
    """A docstring without its proof, and with each section as a list."""

    def as_list(section: re.Match[str]) -> str:
        items = re.split(r"\n    (?=\S)", section[2].strip())
        lines = (re.sub(r"^(\**\w+):", r"`\1`:", " ".join(item.split())) for item in items)
        return f"{section[1]}:\n\n" + "".join(f"- {line}\n" for line in lines)

    text = re.sub(r"\n\nProof.*", "", inspect.cleandoc(value.__doc__ or ""), flags=re.S)
    return _SECTION.sub(as_list, text).strip()


def _signature(value: Any) -> str:
    """The parameters' names and simple defaults. A data model gives its fields."""
    if inspect.isclass(value) and issubclass(value, BaseModel):
        return f"({', '.join(name for name in value.model_fields if name != 'kind')})"
    if inspect.isclass(value) and issubclass(value, BaseException):
        return ""
    shown = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(value).parameters.values()
        if each.name != "self"
    ]
    return re.sub(r"<[^()]*?>+", "...", str(inspect.Signature(shown)))


def _methods(value: Any) -> Iterator[str]:
    """One line for each public method or property that the project defines and documents."""
    ours = [k for k in getattr(value, "__mro__", ()) if k.__module__.startswith(tuple(PUBLIC))]
    for name in dict.fromkeys(name for base in ours for name in vars(base)):
        member = getattr(value, name, None)
        is_property = isinstance(member, property | cached_property)
        if not name.startswith(("_", "model_")) and (is_property or inspect.isroutine(member)):
            summary = " ".join((inspect.getdoc(member) or "").partition("\n\n")[0].split())
            if summary:
                yield f"- `.{name}{'' if is_property else _signature(member)}`: {summary}"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(page(), encoding="utf-8")
