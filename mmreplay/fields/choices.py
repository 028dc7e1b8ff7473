"""Which codec the caller chose for which mapped array."""

from collections.abc import Mapping
from typing import Any

from mmreplay.disk import codecs
from mmreplay.errors import ArgumentError
from mmreplay.fields import KINDS
from mmreplay.fields.base import Arrays, ArraySchema
from mmreplay.values import trees
from mmreplay.values.schema import Leaf, Schema

Choices = dict[str, str]  # the user's name of a codec, by the name of an array
REST = "*"


def checked(setting: Any, argument: str = "codecs") -> Any:
    """None, one name, or a nested dict of them, each in its usual spelling."""
    if isinstance(setting, Mapping):
        leaves = trees.walk(setting, (argument,)) if setting else ()
        return trees.build((path[1:], checked(name or "", trees.label(path))) for path, name in leaves) or None
    return None if setting is None else getattr(codecs.named(setting, argument), "label", codecs.AUTO)


def codecs_in(setting: Any) -> list[codecs.Codec]:
    names = [name for _, name in trees.walk(setting)] if isinstance(setting, dict) else [setting or codecs.AUTO]
    return [codec for name in names if (codec := codecs.named(name))]


def require(setting: Any) -> None:
    """Raise MissingExtraError now, and not once there are rows to encode."""
    for codec in codecs_in(setting):
        codec.library()


def mapped_array(leaf: Leaf) -> ArraySchema | None:
    return next((array for array in KINDS[leaf.kind].arrays(leaf) if not array.resident), None)


def mapped_arrays(schema: Schema) -> dict[Leaf, ArraySchema]:
    return {leaf: array for leaf in schema.stored if (array := mapped_array(leaf))}


def _refusal(path: trees.Path, name: str, leaves: list[Leaf], mapped: Mapping[Leaf, ArraySchema]) -> ArgumentError:
    where = f"codecs: got {name!r}" + (f" for {'/'.join(path)}" if path else "")
    if leaves[0].path[0] == "next_obs":
        return ArgumentError(f"{where}, which is stored with obs. Name that")
    if not any(leaf in mapped for leaf in leaves):
        return ArgumentError(f"{where}, which is small enough to be held in RAM, and has no codec to choose")
    shapes = ", ".join(f"{leaf.label} is {leaf.dtype} {mapped[leaf].shape}" for leaf in leaves[:8] if leaf in mapped)
    takes = getattr(codecs.named(name), "takes", "")
    return ArgumentError(f"{where}, which takes {takes}. But {shapes}. If that is a stack of frames, pass frame_stack")


def resolve(schema: Schema, setting: Any, *, strict: bool = True) -> Choices:
    """What a setting says about each array that it covers. Of two keys that cover one, the more exact wins.

    A key for one leaf must fit it. A name for many leaves goes to those that it suits, of which a lossy codec needs at
    least one. A lossless codec leaves the others to "auto", and a lossy one says nothing about them. Unless
    ``strict``, what does not fit is passed over.
    """
    mapped, entries, choices = mapped_arrays(schema), [], Choices()
    for path, name in trees.walk(setting) if isinstance(setting, dict) else [((), setting)] if setting else ():
        path = () if path == (REST,) and REST not in schema.fields else path
        leaves = schema.named(path) if path else list(schema.stored)
        if strict and not leaves:
            known = ", ".join("/".join(leaf.path) for leaf in schema.stored[:32])
            raise ArgumentError(f"codecs names {'/'.join(path)}, but the fields are {known}")
        entries.append((path, name, leaves))
    for path, name, leaves in sorted(entries, key=lambda entry: (bool(entry[0]), -len(entry[2]), len(entry[0]))):
        codec, arrays = codecs.named(name), [mapped[leaf] for leaf in leaves if leaf in mapped]
        test = codec and (codec.fits if path and len(leaves) == 1 else codec.suits)
        taken, lossy = [array for array in arrays if not test or test(array.dtype, array.shape)], codec and codec.lossy
        if strict and ((path and not arrays) or (lossy and not taken)):
            raise _refusal(path, name, leaves, mapped)
        choices |= {array.name: name if array in taken else codecs.AUTO for array in (taken if lossy else arrays)}
    return choices


def combined(earlier: Any, later: Any) -> Any:
    """The setting of a store that had one and is given another. The later one wins wherever it says anything."""
    if later is None:
        return earlier
    if earlier is None or not isinstance(later, dict) or REST in later:
        return later
    return {**earlier, **later} if isinstance(earlier, dict) else {REST: earlier, **later}


def for_added(schema: Schema, arrays: Arrays, setting: Any) -> Choices:
    """The choices for a store with these ``arrays``, which ``add_field`` is about to give this schema.

    A store from version 1.1 or earlier has no record of its setting. If all its arrays agree on a lossless codec,
    that was it.
    """
    stored = {arrays[array.name].spec.choice for array in mapped_arrays(schema).values() if array.name in arrays}
    if setting is None and len(stored) == 1:
        (choice,) = stored
        setting = None if any(codec.lossy for codec in codecs_in(choice)) else choice
    return resolve(schema, setting, strict=False)


def check_resumed(schema: Schema, arrays: Arrays, setting: Any) -> None:
    """Refuse a setting that asks for other codecs than a store has.

    Version 1.1 gave every added field "auto", whatever the setting. So only a key for that very field contradicts it.
    """
    choices = resolve(schema, setting)
    keys = {"/".join(path) for path, _ in trees.walk(setting)} if isinstance(setting, dict) else set()
    for leaf, array in mapped_arrays(schema).items():
        spec = arrays[array.name].spec
        if leaf.default is not None and spec.choice == codecs.AUTO and "/".join(leaf.path) not in keys:
            continue
        if (asked := choices.get(array.name, spec.choice)) not in (spec.choice, spec.codec.label):
            key = "/".join(leaf.path)
            raise ArgumentError(
                f"codecs: got {asked!r} for {key}, but the store has {spec.choice!r}. Leave codecs out to keep that, "
                f"or recode the store first, with: mmreplay compact PATH --codec {key}={asked}"
            )
