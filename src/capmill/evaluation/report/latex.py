"""Escaping any text for LaTeX, without packages."""

import re
import unicodedata
from collections.abc import Iterable

_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
).split()
_MATH_COMMANDS = {
    "±": "pm", "×": "times", "≥": "geq", "≤": "leq", "≠": "neq", "≈": "approx", "∼": "sim",
    "∞": "infty", "∈": "in", "∗": "ast", "★": "star", "⊕": "oplus", "⊗": "otimes", "∆": "Delta",
    "✓": "surd", "✔": "surd", "√": "surd", "✗": "times", "✘": "times", "→": "to", "←": "gets",
    "↑": "uparrow", "↓": "downarrow", "↔": "leftrightarrow", "⇒": "Rightarrow", "ℓ": "ell",
}  # fmt: skip
# LaTeX defines these, but its default font encoding, OT1, has no glyph for them.
_T1_CHARACTERS = "«»‹›‚„˛ÐðÞþĐđŊŋĄąĘęĮįŲųǪǫ"
_MACRO = r"\capmillchar"
# XeTeX and LuaTeX accept any character. pdfTeX accepts those that the document's preamble defines.
_MACRO_DEFINITION = (
    rf"\providecommand{{{_MACRO}}}[2]{{\ifdefined\Umathchar#1\else\ifdefined\CJKfamily#1\else"
    r"\ifcsname u8:\detokenize{#1}\endcsname#1\else[U+#2]\fi\fi\fi}%"
)


def _get_greek_letter(name: str) -> str:
    case = "SMALL" if name.islower() else "CAPITAL"
    return unicodedata.lookup(f"GREEK {case} LETTER {name.upper().replace('LAMBDA', 'LAMDA')}")


_REPLACEMENTS = (
    {sign: "\\" + sign for sign in "&%$#_{}"}
    # After the \\ that ends a row, these would be read as its options.
    | {sign: f"{{{sign}}}" for sign in "[*"}
    | {_get_greek_letter(name): f"$\\{name}$" for name in _GREEK}
    | {sign: f"$\\{name}$" for sign, name in _MATH_COMMANDS.items()}
    | {
        sign: rf"{{\ifdefined\Umathchar\else\fontencoding{{T1}}\selectfont\fi {sign}}}"
        for sign in _T1_CHARACTERS
    }
    | {
        "\\": r"\textbackslash{}",
        "^": r"\^{}",
        "~": r"\~{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "−": "$-$",
    }
)


def escape_latex(text: str) -> str:
    """The result may use a macro, which `define_macros` defines."""
    text = re.sub(r"^-(?=\d)", "−", unicodedata.normalize("NFC", text))
    return "".join(map(_escape_character, text))


def _escape_character(character: str) -> str:
    if character in _REPLACEMENTS:
        return _REPLACEMENTS[character]
    code_point = f"{ord(character):04X}"
    if unicodedata.category(character) in ("Cc", "Cs"):  # control characters and surrogates
        return f"{{[U+{code_point}]}}"
    is_latin1 = ord(character) < 0x100
    return character if is_latin1 else f"{_MACRO}{{{character}}}{{{code_point}}}"


def define_macros(lines: Iterable[str]) -> list[str]:
    """The definitions that must precede these escaped lines."""
    return [_MACRO_DEFINITION] if any(_MACRO in line for line in lines) else []
