"""Lower-casing and tokenization of a text column, with ONNX Runtime's contrib operators."""

import functools
import sys

import numpy as np

from jaxhpo.storage.export.columns import Columns
from jaxhpo.storage.export.graph import CONTRIB_DOMAIN, Tensor, concatenate
from jaxhpo_envs.preprocessing.literals import MISSING_LITERALS

# Python's `\w\w+` in the syntax of RE2, whose `\w` is ASCII only.
WORD_PATTERN = r"[\p{L}\p{N}_]{2,}"
_SPACES = r"\s\v\x{1c}-\x{1f}\x{85}\p{Z}"
# A sigma is final if it follows a cased letter and precedes none, ignoring marks in between.
_CASED, _IGNORED = r"[\p{Lu}\p{Ll}\p{Lt}]", r"[\p{Mn}\p{Me}\p{Cf}\p{Lm}\p{Sk}'.:\x{b7}\x{2019}]*"
_CAPITAL_SIGMA, _FINAL_SIGMA = "\u03a3", "\u03c2"


def read_lowercase_text(columns: Columns, name: str) -> Tensor:
    """Return the text column `name` as a vector: trimmed, lower-cased, and empty if missing."""
    pattern = f"(?s)[^{_SPACES}](?:.*[^{_SPACES}])?"
    matches = split_tokens(columns.get_text(name).reshape(-1), pattern)
    texts = _pad_tokens(matches, 0, 1).select_columns(0)
    literals = sorted({*MISSING_LITERALS, *columns.schema.missing})
    is_missing = texts.reshape(-1, 1).equals(literals).reduce("Max", keepdims=False)
    replacement = columns.parse_strings(name, [""]).fillna("").iloc[0]
    return _convert_to_lowercase(texts.replace_where(is_missing, replacement))


def split_tokens(texts: Tensor, pattern: str) -> Tensor:
    """Return `[rows, tokens]`: the matches of `pattern` in the vector `texts`, padded with ""."""
    return texts.apply(
        "Tokenizer", domain=CONTRIB_DOMAIN, tokenexp=pattern, mark=0, mincharnum=1, pad_value=""
    )


def hash_tokens(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row index and the signed MurmurHash3 of each of the padded `tokens`, in order."""
    is_token = ~tokens.equals("")
    rows = is_token.apply("NonZero", dtype=np.int64).apply("Gather", 0)
    tokens = tokens.compress(is_token)
    hashes = tokens.apply("MurmurHash3", domain=CONTRIB_DOMAIN, positive=0, dtype=np.int32)
    return rows, hashes.astype(np.int64)


def _pad_tokens(tokens: Tensor, left_count: int, right_count: int) -> Tensor:
    row_count = tokens.get_size(0).reshape(1)
    shape = concatenate([row_count, tokens.graph.add_constant([1])], axis=0)
    padding = tokens.convert_operand([[""]]).apply("Expand", shape)
    return concatenate([*[padding] * left_count, tokens, *[padding] * right_count])


def _convert_to_lowercase(texts: Tensor) -> Tensor:
    """Apply `str.lower`. `StringNormalizer` can convert only ASCII without an installed locale."""
    texts = texts.apply("StringNormalizer", case_change_action="LOWER", locale="C")
    capitals = _list_capitals()
    # Each segment is one capital or a run of other characters, so ASCII text has one segment.
    pattern = "[{0}]|[^{0}]+".format("".join(capitals))
    padded = _pad_tokens(split_tokens(texts, pattern), 2, 3)
    shifted = [padded.slice_axis(start, start - 4 or None) for start in range(5)]
    before, segments, after = (
        shifted[0].apply("StringConcat", shifted[1]),
        shifted[2],
        shifted[3].apply("StringConcat", shifted[4]),
    )
    is_sigma = segments.equals(_CAPITAL_SIGMA)
    follows_letter, precedes_letter = (
        context.replace_where(~is_sigma, "").apply("RegexFullMatch", pattern=f"(?s){expression}")
        for context, expression in (
            (before, f".*{_CASED}{_IGNORED}"),
            (after, f"{_IGNORED}{_CASED}.*"),
        )
    )
    lowercase = np.array([capital.lower() for capital in capitals], object)
    converted = segments.map_values(np.array(capitals, object), lowercase, "")
    segments = segments.replace_where(~converted.equals(""), converted)
    segments = segments.replace_where(follows_letter & ~precedes_letter, _FINAL_SIGMA)

    def append_segment(index: Tensor, joined: Tensor) -> Tensor:
        return joined.apply("StringConcat", segments.apply("Gather", index + 1, axis=1))

    return texts.graph.add_loop(
        segments.get_size(1) - 1, segments.select_columns(0), append_segment
    )


@functools.cache
def _list_capitals() -> list[str]:
    characters = map(chr, range(sys.maxunicode + 1))
    return [character for character in characters if character.lower() != character]
