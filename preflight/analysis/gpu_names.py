"""Matches a GPU's name, as a person writes it, to a data sheet or to a fleet's models."""

import re
from collections.abc import Collection

from preflight.model.base_record import clip
from preflight.model.hardware import GpuModel, models_with_data_sheets
from preflight.model.questions.common import QuestionError

VENDOR_WORDS = {"amd", "instinct", "nvidia"}


def find_gpu(name: str) -> GpuModel:
    """Return the data sheet for a name such as `H100-SXM`, `A100-80GB` or `AMD Instinct MI300X`."""
    if len(matches := _matching_sheets(name)) != 1:
        choices = matches or models_with_data_sheets()
        raise _must_be_one_of(name, [gpu.usual_name for gpu in choices])
    return matches[0]


def find_reported_models(name: str, reported: Collection[str]) -> set[str]:
    """Return those of the models that nodes report which a name means. All are the same GPU."""
    wanted, sheets = _words(name), {model: _own_sheet(model) for model in sorted(reported)}
    usual = {model: sheet.usual_name if sheet else model for model, sheet in sheets.items()}
    own_sheet = _own_sheet(name)
    same = [m for m in sheets if _words(m) == wanted or (own_sheet and sheets[m] is own_sheet)]
    if same:
        return set(same)
    # Part of a name will do, if only one of the fleet's models has it.
    similar = {model for model in usual if wanted and wanted <= _words(f"{model} {usual[model]}")}
    if len({usual[model] for model in similar}) == 1:
        return similar
    if not usual:
        raise QuestionError("gpu: no node has reported a GPU")
    raise _must_be_one_of(name, sorted(set(usual.values())), "the fleet's models: ")


def _own_sheet(name: str) -> GpuModel | None:
    matches = _matching_sheets(name)
    return matches[0] if len(matches) == 1 else None


def _matching_sheets(name: str) -> list[GpuModel]:
    """Return the data sheets that have every word of a name. Cards count only if no board does."""
    wanted = _words(name)
    named = [
        gpu
        for gpu in models_with_data_sheets()
        if wanted and wanted <= _words(f"{gpu.name} {gpu.usual_name} {gpu.memory_gib}GB")
    ]
    return [gpu for gpu in named if not gpu.card] or named


def _words(text: str) -> set[str]:
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=sxm)\d|hbm\w*", "", text.lower()))
    return set(words) - VENDOR_WORDS


def _must_be_one_of(name: str, choices: list[str], which: str = "") -> QuestionError:
    names = ", ".join(choice.replace(" ", "-") for choice in choices)
    return QuestionError(f"gpu: '{clip(name, 60)}' must be one of {which}{clip(names, 1000)}")
