"""How well a tokenizer fits a dataset's captions."""

from typing import NamedTuple

from prep.recipe import Recipe

_TOO_MANY_UNKNOWN = 0.01
_TOO_MANY_CUT = 0.10


class TokenFit(NamedTuple):
    """Sums over captions, of the fields of `Encoded`."""

    captions: int
    tokens: int  # the sum of `lengths`
    unknown: int
    cut: int

    @property
    def unknown_share(self) -> float:
        return self.unknown / max(self.tokens, 1)

    @property
    def cut_share(self) -> float:
        return self.cut / max(self.captions, 1)

    def warnings(self, recipe: Recipe) -> list[str]:
        """What is wrong, each with its remedy."""
        train = "`prep tokenizer train CAPTIONS FOLDER`, then build with `--tokenizer FOLDER`"
        found = []
        if self.unknown_share > _TOO_MANY_UNKNOWN:
            found.append(
                f"{self.unknown_share:.1%} of tokens are unknown to the tokenizer {recipe.tokenizer!r}, so"
                f" their text is lost. Train one that fits with {train}."
            )
        if self.cut_share > _TOO_MANY_CUT:
            found.append(
                f"{self.cut_share:.1%} of captions were cut to {recipe.context_length} tokens. Raise"
                f" context_length in the recipe, or train a tokenizer that needs fewer with {train}."
            )
        return found
