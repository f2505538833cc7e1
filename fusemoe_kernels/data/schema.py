"""What a run remembers of its tables, so that it reads later ones by name."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

FORMAT = 1
TASKS = ("binary", "multiclass", "multilabel", "regression")

Kind = Literal["number", "category", "occurrence", "vector", "age"]


@dataclasses.dataclass(frozen=True)
class Code:
    """One code of a modality.

    Attributes:
        name: The code, or the column of a wide table.
        kind: What its events carry. A "number", an "occurrence" (1) and an "age" (years from
            `MEDS_BIRTH` to the prediction time) have one channel. A "category" has only those of
            its `categories`, and a "vector" shares its modality's.
        categories: Its texts, each with a channel that is 1 for it and 0 for any other text.
    """

    name: str
    kind: Kind
    categories: tuple[str, ...] = ()

    @property
    def channels(self) -> list[str]:
        """The names of its own channels."""
        own = [] if self.kind in ("category", "vector") else [self.name]
        return own + [f"{self.name}={category}" for category in self.categories]


@dataclasses.dataclass(frozen=True)
class Modality:
    """Codes that are encoded together.

    Attributes:
        codes: In the order of their channels.
        static: Whether it takes the events without a time, and not those with one.
        width: The length of its vectors, or 0 if it has none.
        reach: The least, median and greatest time from a training sample's first step to its
            prediction time.
        spacing: The same of a sample's mean time between steps.
    """

    codes: tuple[Code, ...]
    static: bool
    width: int = 0
    reach: tuple[float, ...] = ()
    spacing: tuple[float, ...] = ()

    @property
    def channels(self) -> list[str]:
        """The names of its channels, in order."""
        if self.width:
            return [str(place) for place in range(self.width)]
        return [channel for code in self.codes for channel in code.channels]


@dataclasses.dataclass(frozen=True)
class Target:
    """What is predicted.

    Attributes:
        task: "binary", "multiclass", "multilabel" or "regression".
        names: The name of each of the labels' K columns.
        classes: For "multiclass", the name of each class, by its number.
    """

    task: str
    names: tuple[str, ...]
    classes: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Schema:
    """How `read_tables` turned tables into channels. Pass it back to read others the same way.

    Attributes:
        modalities: By name, sorted.
        target: None if there were no labels.
        time_unit: "hours" for date-times and durations, "as given" for numbers, or None if nothing
            had a time.
        prediction_times: Whether the labels had them. If so, later labels must have them too.
        columns: The option of `read_tables`, which later tables may follow or not.
        time_format: The option of `read_tables`.
    """

    modalities: dict[str, Modality]
    target: Target | None
    time_unit: str | None
    prediction_times: bool
    columns: dict[str, Any]
    time_format: str | None

    @property
    def channels(self) -> dict[str, list[str]]:
        """The names of each modality's channels, in order."""
        return {name: modality.channels for name, modality in self.modalities.items()}

    @property
    def static(self) -> list[str]:
        """The modalities without times."""
        return [name for name, modality in self.modalities.items() if modality.static]

    @property
    def vectors(self) -> list[str]:
        """The modalities whose events are vectors."""
        return [name for name, modality in self.modalities.items() if modality.width]

    def to_dict(self) -> dict[str, Any]:
        """Plain values, for `json.dump` or `torch.save`."""
        return {"format": FORMAT, **dataclasses.asdict(self)}

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> Schema:
        """Rebuild a schema.

        Args:
            state: What `to_dict` gave.
        """
        try:
            fields = dict(state)
            if (found := fields.pop("format")) <= FORMAT:
                modalities = {name: _modality(**own) for name, own in state["modalities"].items()}
                target = state["target"] and Target(**_with_tuples(state["target"]))
                fields.update(modalities=modalities, target=target)
                return cls(**fields)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"state must be a Schema's to_dict(), got {error!r}") from None
        raise ValueError(
            f"state has format {found}, and this version reads up to {FORMAT}; "
            "upgrade fusemoe-kernels"
        )


def _modality(codes: list[Mapping[str, Any]], **fields: Any) -> Modality:
    return Modality(tuple(Code(**_with_tuples(code)) for code in codes), **_with_tuples(fields))


def _with_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()
    }
