"""Which of a checkpoint's matrices are quantised, and in which scheme."""

import abc
import functools
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hla_jax.families.fields import Fields
from hla_jax.families.layout import Tensor
from hla_jax.families.quantised.scheme import Found, Scheme

CACHE_SCALES = r".*\.[qkv]_(scale|zero_point|bias)$"
"""Tensors for a quantised KV cache, which a cache of floats does not need."""


class Recipe(abc.ABC):
    """What a checkpoint declares about its quantisation."""

    unused: tuple[str, ...] = ()
    """Regular expressions for tensors that no forward pass reads."""
    rotated: bool = False
    """Whether QuaRot has rotated the residual stream."""

    @property
    def tensor_names(self) -> Collection[str] | None:
        """The names of all the checkpoint's tensors, if the declaration lists them."""
        return None

    @property
    def schemes(self) -> Sequence[Scheme]:
        """The schemes in which the files may have any matrix, whatever is announced for it."""
        return ()

    @abc.abstractmethod
    def announced(self, path: str, matrix: Tensor) -> Scheme | None:
        """Returns the scheme that the declaration gives to a tensor of the weight at `path`."""

    def scheme_of(self, path: str, matrix: Tensor, found: Found | None) -> Scheme | None:
        """Returns a matrix's scheme, or None for floats. Where a config and the files disagree, they win.

        Configs name modules, which a family may store under other names, and some omit what they leave out.
        """
        if found is None:
            return self.announced(path, matrix)
        stored = [scheme for scheme in self.schemes if scheme.is_stored(matrix, found)]
        if len(stored) == 1:
            return stored[0]
        if not stored:
            return None if matrix.name in found else self.announced(path, matrix)
        # A matrix that only lacks a tensor, such as its zero points, must not pass for a simpler scheme.
        announced = self.announced(path, matrix)
        if announced and announced in stored and announced.accounts_for(matrix, found, stored):
            return announced
        stored.sort(key=lambda scheme: scheme is not announced)
        return next((scheme for scheme in stored if scheme.fits(matrix, found)), stored[0])


def is_linear(path: str, matrix: Tensor) -> bool:
    """Whether a tensor is one that quantisers take for a linear layer of the text model."""
    in_text_model = path.startswith(("layers.", "head")) and not path.endswith(".router")
    return (
        in_text_model and matrix.name.endswith(".weight") and len(matrix.shape) == 2 and matrix.shape[0] > 1
    )


class Target(NamedTuple):
    matches: Callable[[str], object]
    """A test of a module's name, such as `model.layers.0.mlp.up_proj`."""
    scheme: Scheme | None


@dataclass(frozen=True, eq=False)
class ByModule(Recipe):
    """Gives each linear layer the scheme of the first target that matches its name."""

    targets: Sequence[Target]
    unused: tuple[str, ...] = (CACHE_SCALES,)

    @functools.cached_property
    def schemes(self) -> Sequence[Scheme]:
        return list(dict.fromkeys(scheme for _, scheme in self.targets if scheme))

    def only_named(self) -> "ByModule":
        """Returns the same recipe, in which a target for every linear layer announces none."""
        named = [target for target in self.targets if target.matches is not any_module]
        return ByModule([*named, Target(any_module, None), *self.targets])

    def announced(self, path: str, matrix: Tensor) -> Scheme | None:
        if not is_linear(path, matrix):
            return None
        module = matrix.name.removesuffix(".weight")
        return next((scheme for matches, scheme in self.targets if matches(module)), None)


def plain_name(name: str) -> str:
    """Drops the part of a name that versions of `transformers` put in different places."""
    return name.replace("language_model.", "")


def any_module(module: str) -> bool:
    return True


def one_of(names: Iterable[str]) -> Callable[[str], bool]:
    """Returns a test for these modules, and for the experts in them."""
    known = {plain_name(name).lower() for name in names}

    def matches(module: str) -> bool:
        module = plain_name(module).lower()
        return module in known or (".experts." in module and module.rsplit(".", 2)[0] in known)

    return matches


def pattern(fields: Fields, key: str, text: str) -> Callable[[str], object]:
    """Compiles a regular expression that `key` holds."""
    try:
        return re.compile(text).match
    except (re.error, RecursionError, OverflowError) as cause:
        fields.refuse(key, f"{text[:60]!r} is not a regular expression ({cause})")
