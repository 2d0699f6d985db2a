"""Keeps tokens and passwords out of everything that we print or store.

A secret is recognised by its value, where the environment or the command gave it; by the name that it is assigned to;
by its place in a login command or a URL; or by its own shape.
"""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

HIDDEN = "***"
SHORTEST = 6  # a shorter value would blank out ordinary words and numbers

_OWNERS_OF_KEYS = "api|access|secret|private|auth|account|license|wandb|comet|swanlab|neptune|openai|hf"
_WORD = rf"token|secret|passw(?:or)?d|passphrase|credentials?|(?:{_OWNERS_OF_KEYS})[-_.]?key|auth"
_SECRET_NAME = re.compile(rf"(?i:{_WORD})$|_(?:KEY|PASS|PWD|PAT)$")
_TOKEN_OF_TEXT = (
    r"(?i)(?<![a-z])(?:eos|bos|eot|eod|pad|unk|sep|cls|mask|image|video|audio|start|end|stop|special|next|last|per)"
    r"[-_]?token$"
)
# These hold a key only if the value looks like one. OpenRLHF's --use_wandb takes the key; others' is a switch.
_VAGUE_NAMES = ("key", "use_wandb", "use-wandb")
_LONGEST_KEY = 128
_WORDS_OF_PROSE = ("token", "secret", "auth", "credential", "credentials", "password")
_NO_SECRET = (
    r"(?i)true|false|none|null|not?|is|(?:un)?set|missing|required|invalid|\d{1,5}|\d+\.\d*|\W*|<.*>|\$\{?\w+\}?"
)
_CODE = r"[a-z_]+(?:\.[A-Za-z_]+)+(?:[(\[].*)?|[a-z]+_[a-z_]+\(.*"  # as in args.hf_token or get_token()

# The patterns below are compiled on first use, which most runs never reach.
_END_OF_A_NAME = r"(token|secret|_pass|password|passwd|passphrase|pwd|_pat|credentials?|key|auth|wandb)(?![a-z0-9_])"
_ASSIGNMENT = r"""(?ix)
    (?<![\w.-]) (?P<name> [\w.-]* (?:token|secret|pass(?:word|wd|phrase)?|pwd|pat|credentials?|key|auth|wandb) )
    (?: (?P<comma> \\*['"] ,\s* (?=\\*['"]) )           # '--token', 'value'
      | (?:\\*['"]\]?)? (?: (?P<equals> (?::\ *str)? \ *=(?!=)\ * ) | (?P<colon> \ *:[ \t]* ) )
      | (?P<space> \ + ) )
"""
_QUOTED_VALUE = r"""[bfru]?(?P<quote>\\*['"])(?P<value>.*?)(?:(?P=quote)|$)"""
_BARE_VALUE = r"""(?P<value>[^\s'"`]+?)(?=[,;)}]*(?:[\s'"`]|$)|&\w+=)"""
_LOGIN = (
    r"""(?i)\b(?:wandb|swanlab|comet|neptune|huggingface-cli|huggingface_hub|hf|auth|modelscope|docker|podman)"""
    r"""[\\'", .]{1,8}login\b(?P<arguments>[^\n;&|`)\]]{1,512})"""
)
_URL_PASSWORD = r"""://[^/\s:@\[]{0,512}:(?!\d+/)([^\s'"]{1,512})@"""
# What a text must hold for the pattern to be worth trying; and the pattern, whose first group is kept.
_SHAPES = (
    ("proxy", r"""(?i)(proxy[\\'"\]]{0,4} *[=: ] *[\\'"]{0,4}(?:\w+://|(?!\w+://)))[^\s'"]{1,512}(?=@)"""),
    ("://", r"""(://)[^/\s:@\[]{0,512}:(?!\d+/)[^\s'"]{1,512}(?=@)"""),  # a password may hold / # ? and @
    ("://", r"(://)[^/\s]{1,512}(?=@)"),
    ("://", r"(://[^/\s:]{1,512}:)(?!\d*\.\.\.|\d+/)[^\s@]{1,512}\.\.\."),  # cut short before its @
    ("?", r"(?i)([?&](?:[\w-]{0,20}signature|sig|key)=)[^\s&'\"`]+"),
    ("", r"\b()(?:hf_|ghp_|gho_|github_pat_|glpat-|sk-|wandb_v1_)[A-Za-z0-9][\w-]{23,}"),
    ("bearer ", r"(?i)\b(bearer +)[\w.~+/=-]{16,}"),
    ("authorization", r"""(?i)(authorization[\\'"]{0,4}: *[\\'"]{0,4}(?:basic|token|bearer) +)[^\s'"]+"""),
    ("curl", r"""(curl\b.{0,200}? (?:-u|-U|--user|--proxy-user) +['"]?[^\s:]{1,100}:)[^\s'"]+"""),
    ("login", r"(\blogin\b.{0,200}? -[pk] +)[^\s`]+"),
)

Span = tuple[int, int]


def is_secret(name: str) -> bool:
    """Tell whether a variable, flag or setting of this name holds a secret."""
    return bool(_SECRET_NAME.search(name)) and not re.search(_TOKEN_OF_TEXT, name)


def secrets_in(variables: Mapping[str, str], argv: Sequence[str] = ()) -> set[str]:
    """Collect the secret values of an environment and a command line."""
    pairs = list(variables.items())
    for word in argv:
        name, _, value = word.partition("=")
        pairs.append((name, value))
    pairs += [(flag, value) for flag, value in itertools.pairwise(argv) if _is_flag_and_value(flag, value)]
    found = set()
    for name, value in pairs:
        if _holds_secret(name, value):
            found.add(value)
        found.update(_passwords_in(name, value))
    line = " ".join(argv)
    found.update(line[start:end] for start, end in _login_keys(line))
    return {value for value in found if len(value) >= SHORTEST}


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Hide the given values, and whatever stands where a secret would or has the shape of one."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
        if "..." in text:  # it may have been cut short
            for end in range(min(len(secret), 200), 3, -1):
                text = text.replace(f"{secret[:end]}...", f"{HIDDEN}...")
    lowered = text.lower()
    for sign, shape in _SHAPES:
        if sign in lowered:
            text = re.sub(shape, rf"\1{HIDDEN}", text)
    text = _hide(text, _assigned_secrets(text))
    return _hide(text, _login_keys(text))


def redact_all(value: Any, secrets: Iterable[str] = (), name: str = "") -> Any:
    """`redact` every string in JSON-like data. `name` is the key or flag that the value stands under."""
    if isinstance(value, str | os.PathLike):
        text = str(value)
        if len(text) >= SHORTEST and _holds_secret(name, text):
            return HIDDEN
        return redact(text, secrets)
    if isinstance(value, Mapping):
        return {key: redact_all(item, secrets, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = []
        for before, item in itertools.pairwise(["", *value]):
            flag = before if _is_flag_and_value(before, item) else ""
            items.append(redact_all(item, secrets, flag))
        return items
    return value


def _is_flag_and_value(flag: object, value: object) -> bool:
    return isinstance(flag, str) and flag.startswith("-") and not str(value).startswith("-")


def _holds_secret(name: str, value: str) -> bool:
    if is_secret(name):
        return True
    if not name.lower().endswith(_VAGUE_NAMES):
        return False
    return bool(re.search(r"(?=[A-Za-z]{0,15}\d)[A-Za-z\d]{16}", value))  # 16 letters and digits, one a digit


def _looks_random(word: str) -> bool:
    """Tell whether this is more like a key than like a word of a sentence or the name of a variable."""
    if re.fullmatch(r"[A-Z]+(_[A-Z]+)+", word):
        return False
    has_digit_or_mixed_case = bool(re.search(r"\d|[a-z][A-Z]", word))
    return len(word) >= 20 or (len(word) >= 7 and has_digit_or_mixed_case)


def _passwords_in(name: str, value: str) -> list[str]:
    """Find the password of a URL, and its start: a parser that stops at # / or ? quotes that as a bad port."""
    if "@" not in value:
        return []
    if name.lower().endswith("proxy"):  # it has no path, and needs no scheme
        without_scheme = value.split("://", 1)[-1]
        login = without_scheme.rpartition("@")[0]
        passwords = [login.partition(":")[2]]
    else:
        passwords = re.findall(_URL_PASSWORD, value)
    return passwords + [re.split(r"[#/?]", password)[0] for password in passwords]


def _assigned_secrets(text: str) -> Iterator[Span]:
    """Find where a secret follows its name, as a shell, an argument list, YAML, JSON, INI or Python would write it."""
    if not re.search(_END_OF_A_NAME, text.lower()):
        return
    done = 0
    for assignment in re.finditer(_ASSIGNMENT, text):
        if assignment.end() < done:  # within the last secret
            continue
        start = assignment.end()
        end = len(text) if is_secret(assignment["name"]) else start + _LONGEST_KEY
        quoted = re.compile(_QUOTED_VALUE, re.MULTILINE).match(text, start, end)
        found = quoted or re.compile(_BARE_VALUE).match(text, start, end)
        if found and _assigns_secret(assignment, found["value"], quoted=bool(quoted)):
            done = found.end()
            yield found.span("value")


def _assigns_secret(assignment: re.Match[str], value: str, *, quoted: bool) -> bool:
    """Tell whether the value after a name is a secret, and not prose or code."""
    name = assignment["name"]
    if not _holds_secret(name, value) or re.fullmatch(_NO_SECRET, value):
        return False
    if assignment["comma"] or assignment["space"]:
        if name.startswith("--"):
            return not value.startswith("-")
        is_no_prose = name.isupper() or name == "password"
        return is_no_prose and _looks_random(value)
    if quoted:
        return True
    if assignment["equals"]:
        return not re.fullmatch(_CODE, value) and value != name
    before = assignment.string[max(assignment.start() - 2, 0) : assignment.start()]
    in_a_sentence = name.lower() in _WORDS_OF_PROSE and bool(re.fullmatch(r"[a-z] ", before))
    names_a_file = before.endswith("/")  # as in "/etc/passwd: permission denied"
    return _looks_random(value) or not (in_a_sentence or names_a_file)


def _login_keys(text: str) -> Iterator[Span]:
    """Find where a key follows `wandb login` or its kin, in a command, an argument list or a call."""
    if "login" not in text:
        return
    for login in re.finditer(_LOGIN, text):
        for word in re.compile(r"""[^\s\\'",(=]+""").finditer(text, *login.span("arguments")):
            if re.fullmatch(r"\w[\w+*-]*", word[0]) and _looks_random(word[0]):
                yield word.span()


def _hide(text: str, spans: Iterable[Span]) -> str:
    parts, done = [], 0
    for start, end in spans:
        parts += [text[done:start], HIDDEN]
        done = end
    return "".join(parts) + text[done:]
