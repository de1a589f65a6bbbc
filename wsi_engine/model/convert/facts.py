"""What an import must know of a model. Each fact comes from its files, a flag or a question; none is guessed."""

import csv
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, ValidationError

from wsi_engine.common.records import Strict
from wsi_engine.errors import UsageError
from wsi_engine.model.card import MAX_CLASSES, ClassName, Output

Triple = tuple[float, float, float]
Scores = Literal["logits", "probabilities"]
Scaling = Literal["imagenet", "0..1", "-1..1", "0..255"]
SCALINGS: dict[Scaling, tuple[Triple, Triple]] = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "0..1": ((0, 0, 0), (1, 1, 1)),
    "-1..1": ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    "0..255": ((0, 0, 0), (1 / 255, 1 / 255, 1 / 255)),
}
"""The mean and the standard deviation that take pixels from 0..1 to each."""
_KINDS_OF_FLAG = {
    **dict.fromkeys(["classes", "lesions", "carcinoma"], ("classes", "map")),
    **dict.fromkeys(["cell", "margin", "stride"], ("map",)),
    "values": ("values",),
    "scores": ("classes", "map", "values"),
    "resize": ("classes", "values", "features"),
}
"""The flags that only some kinds of output have."""
Ask = Callable[[str], str]
"""Puts a question to a person."""


def _items(value: Any) -> Any:
    """Typed lists are rows of CSV, so that a name with a comma can be quoted."""
    if not isinstance(value, str):
        return value
    return [item.strip() for row in csv.reader(value.splitlines(), skipinitialspace=True) for item in row]


def _channels(value: Any) -> Any:
    items = [value] if isinstance(value, int | float) else _items(value)
    return items * 3 if isinstance(items, list | tuple) and len(items) == 1 else items


def _sides(value: Any) -> Any:
    sides = value.lower().split("x") if isinstance(value, str) else [value] if isinstance(value, int) else value
    return sides * 2 if isinstance(sides, list) and len(sides) == 1 else sides


_Level = Annotated[float, Field(ge=0, le=1)]
"""A mean on a scale of 0 to 255 would pass every check, and give nonsense."""
_Side = Annotated[int, Field(ge=16, le=4096)]
Size = Annotated[tuple[_Side, _Side], BeforeValidator(_sides)]
"""Width and height."""
_Names = Annotated[tuple[ClassName, ...], Field(max_length=MAX_CLASSES), BeforeValidator(_items)]


class Facts(Strict):
    """The fields are named as the flags of `wsi-engine models import`. None stands for not known yet."""

    output: Output | None = None
    values: Annotated[_Names, Field(min_length=1)] | None = None
    classes: Annotated[_Names, Field(min_length=1)] | None = None
    lesions: _Names | None = None
    carcinoma: _Names | None = None
    mpp: float | None = Field(default=None, ge=0.1, le=20)
    tile: Size | None = None
    resize: Size | None = None
    cell: int | None = Field(default=None, ge=1)
    margin: int | None = Field(default=None, ge=0)
    stride: int | None = Field(default=None, ge=1)
    scaling: Scaling | None = None
    mean: Annotated[tuple[_Level, _Level, _Level], BeforeValidator(_channels)] | None = None
    std: Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], BeforeValidator(_channels)] | None = None
    bgr: bool = False
    scores: Scores | None = None
    graph_output: str | None = None
    architecture: str | None = None
    architecture_options: dict[str, Any] = Field(default_factory=dict)
    name: str | None = None
    licence: str = "not stated"
    training_data: str = "not stated"

    @property
    def kind(self) -> Output:
        return self.output or "classes"

    def for_kind(self, kind: Output) -> Self:
        """A config's facts for this kind of output. Configs describe classifiers, so only their names carry over."""
        if kind in _KINDS_OF_FLAG["classes"]:
            return self
        names = self.classes if kind == "values" else None
        return self.model_copy(update={"classes": None, "scores": None, "values": names})

    def check_kind(self) -> None:
        for flag, kinds in _KINDS_OF_FLAG.items():
            if getattr(self, flag) is not None and self.kind not in kinds:
                raise UsageError(
                    f"--{flag} is for --output {' or '.join(kinds)}, not {self.kind}. Leave it out, or change --output."
                )

    def updated(self, flags: Mapping[str, Any]) -> Self:
        """With these values in place of its own, but for those that are None."""
        given = {name: value for name, value in flags.items() if value is not None}
        if ("mean" in given) != ("std" in given) or ("mean" in given and "scaling" in given):
            raise UsageError("Give either --scaling, or both --mean and --std.")
        replaced = {"mean": None, "std": None} if "scaling" in given else {"scaling": None} if "mean" in given else {}
        try:
            return self.model_validate({**dict(self), **replaced, **given})
        except ValidationError as error:
            problem = error.errors()[0]
            flag = str(problem["loc"][0]).replace("_", "-")
            raise UsageError(f"--{flag} {given.get(str(problem['loc'][0]))!s:.100}: {problem['msg']}.") from error

    def all_classes(self) -> tuple[str, ...]:
        """In the order of the outputs. A lone output is the second of two classes."""
        classes = self.classes or ()
        return (f"not {classes[0]}", classes[0]) if len(classes) == 1 else classes

    def classes_by_severity(self) -> tuple[str, ...]:
        lesions = self.chosen("lesions")
        return (*(name for name in self.all_classes() if name not in lesions), *lesions)

    def chosen(self, flag: Literal["lesions", "carcinoma"]) -> tuple[str, ...]:
        """The classes that one of these answers names."""
        names = getattr(self, flag) or ()
        return () if names == ("none",) and "none" not in self.all_classes() else names


def _listing(names: tuple[str, ...]) -> str:
    return ", ".join(names if len(names) <= 30 else (*names[:30], "..."))


def _open_questions(facts: Facts, needs_architecture: bool) -> dict[str, str]:
    among = f" of {_listing(facts.all_classes())}" if facts.classes else ""
    questions = {
        "architecture": "Which timm architecture are the weights for, such as resnet34?",
        "values": "What are its values called, in the order of the model's outputs, with commas between?",
        "classes": "What are the classes, in the order of the model's outputs, with commas between?",
        "lesions": f"Which{among or ' classes'} are lesions, from least to most severe (or: none)?",
        "carcinoma": "Which of the lesions are carcinoma (or: none)?",
        "mpp": "At what scale was it trained, in um/px?",
        "tile": "How large is a tile at that scale, in pixels?",
        "scaling": f"How does it want its pixels: {', '.join(SCALINGS)}? For others there are --mean and --std.",
    }
    settled = {
        "architecture": not needs_architecture,
        "carcinoma": facts.lesions is not None and not facts.chosen("lesions"),
        "scaling": facts.mean is not None,
    }
    settled |= {flag: True for flag, kinds in _KINDS_OF_FLAG.items() if facts.kind not in kinds}
    return {name: text for name, text in questions.items() if getattr(facts, name) is None and not settled.get(name)}


def _check_classes(facts: Facts) -> None:
    classes, lesions, carcinoma = facts.all_classes(), facts.chosen("lesions"), facts.chosen("carcinoma")
    for flag, names, among in (
        ("values", facts.values or (), facts.values or ()),
        ("classes", classes, classes),
        ("lesions", lesions, classes or lesions),
        ("carcinoma", carcinoma, carcinoma if facts.lesions is None else lesions),
    ):
        if len(set(names)) != len(names):
            raise UsageError(f"--{flag} gives a name twice. Give each once.")
        if unknown := [name for name in names if name not in among]:
            kind = "classes" if flag == "lesions" else "lesions"
            raise UsageError(f"--{flag}: {unknown[0]!r} is not among the {kind}: {_listing(among) or 'none'}.")
    if classes and len(lesions) == len(classes):
        raise UsageError("--lesions names every class. Leave out at least one, to label tissue that has no lesion.")
    if lesions and set(carcinoma) != set(lesions[len(lesions) - len(carcinoma) :]):
        raise UsageError("--lesions runs from least to most severe, so the carcinoma classes must come last in it.")


def complete(facts: Facts, source: str, ask: Ask | None, *, needs_architecture: bool) -> Facts:
    """Ask for what is missing, again after a wrong answer. With nobody to ask, name all the flags that are missing."""
    facts.check_kind()
    _check_classes(facts)
    complaint = ""
    while questions := _open_questions(facts, needs_architecture):
        if ask is None:
            listing = " ".join(f"--{name}: {text}" for name, text in questions.items())
            if facts.output is None and "classes" in questions:
                listing += " If it is no classifier, give --output map, values or features."
            raise UsageError(f"{source}: does not say all that a run needs. Add these flags. {listing}")
        name, text = next(iter(questions.items()))
        try:
            answered = facts.updated({name: ask(complaint + text)})
            _check_classes(answered)
        except UsageError as error:
            complaint = f"{error} "
        else:
            facts, complaint = answered, ""
    return facts
