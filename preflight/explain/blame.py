"""Whose code an exception came from, and what that says of one which no phrase knows."""

import re
from dataclasses import replace

from preflight.explain.catalog import Signature, signature_named, signatures
from preflight.explain.tracebacks import Chain, Frame

PYTHON = "Python"
MODEL_CODE = "the model's own code"  # what trust_remote_code downloads
# These do as they are told, so what they raise is the doing of their caller.
FOUNDATIONS = (PYTHON, "torch", "numpy", "PIL", "pandas", "tqdm", "einops", "wrapt", "pydantic", "typing_extensions")
# These only start the script's own function.
STARTERS = ("hydra", "fire", "click", "typer", "absl")

_OFTEN_CLONED = (
    "llamafactory|llmtuner|swift|axolotl|verl|trl|transformers|peft|accelerate|deepspeed|megatron|torchtune|"
    "torchtitan|unsloth|vllm|openrlhf|diffusers|datasets|torch"
)
_PACKAGE = re.compile(
    rf"""(?ix) .*-packages/(?:[^/]+\.egg/)?(\w+)
    | .*/src/({_OFTEN_CLONED})(?<!datasets)/
    | .*/[\w.-]*(?:{_OFTEN_CLONED})[\w.-]*/({_OFTEN_CLONED})(?<!datasets)/  # a clone, as in ms-swift/swift/
    | (deepspeed|transformers|accelerate|torch)/
    | .*(unsloth)_compiled_cache/
    | (?:python/)?(\w+)/.*\.px[id]$ | (?:python/)?(\w+)/.*\.pyx$
    """
)
_OF_PYTHON = re.compile(r"/lib/python\d|/Lib/|^<(frozen|string)|/bin/[\w-]+$")
_MISMATCH = re.compile(
    r"AttributeError: (?!'(NoneType|str|list|dict|tuple|int|float|bool)')"
    r"|TypeError: .*(unexpected keyword|required (positional|keyword-only) argument|positional arguments? but"
    r"|multiple values for)"
)
_REFUSAL = re.compile(r"(ValueError|NotImplementedError|Exception): |AssertionError: \S+ \S+ \S")
_RAISES = re.compile(r"\n\s*raise \w+(Error|Exception)\(")


def package_of(file: str) -> str | None:
    """Name the package that a file is in. None for the user's own code."""
    path = file.replace("\\", "/")
    if "transformers_modules/" in path:
        return MODEL_CODE
    if found := _PACKAGE.match(path):
        return next(name for name in found.groups() if name)
    if _OF_PYTHON.search(path):
        return PYTHON
    return None


def last_own_frame(chain: Chain) -> Frame | None:
    return next((frame for frame in reversed(chain.stack) if package_of(frame.path) is None), None)


def packages_called(chain: Chain) -> list[str]:
    """List the packages between the error and the user's last frame, the innermost first."""
    names = []
    for frame in reversed(chain.stack):
        package = package_of(frame.path)
        if package is None:
            break
        names.append(package)
    return list(dict.fromkeys(names))


def libraries_called(chain: Chain) -> list[str]:
    """List those of `packages_called` that make decisions of their own."""
    return [name for name in packages_called(chain) if name not in FOUNDATIONS + STARTERS]


def package_at_fault(chain: Chain) -> str | None:
    """Name the package that raised the error. None if the user's code did, or the log does not show."""
    return next(iter(libraries_called(chain) or packages_called(chain)), None)


def judge(chain: Chain) -> Signature:
    """Choose the signature for an exception that no phrase knows: by its frames, or else by whose code raised it."""
    for signature in signatures():
        if (signature.raised_in or signature.through) and _fits_frames(signature, chain):
            return replace(signature, weight="error", inferred=True)
    return signature_named(_party(chain))


def _fits_frames(signature: Signature, chain: Chain) -> bool:
    if signature.through and not any(re.search(signature.through, frame.text) for frame in chain.stack):
        return False
    # `through` has seen the wrappers' frames already, so the rest is asked of the root.
    candidates = [chain.root] if signature.through else chain.exceptions
    return any(re.search(signature.raised_in, raised.origin) and signature.fits(raised.text) for raised in candidates)


def _party(chain: Chain) -> str:
    """Give the id of the signature that blames the right party."""
    if not chain.stack:
        return "exception"
    if not packages_called(chain):
        return "own-code"
    libraries = libraries_called(chain)
    if not libraries and last_own_frame(chain):
        return "own-call"
    if libraries[:1] == [MODEL_CODE]:
        return "in-model-code"
    if _MISMATCH.match(chain.root.text):
        return "libraries-disagree"
    raised_by_library = package_of(chain.stack[-1].path) not in FOUNDATIONS
    on_purpose = _REFUSAL.match(chain.root.text) or _RAISES.search(chain.stack[-1].text)
    if raised_by_library and on_purpose and "to unpack" not in chain.root.text:
        return "library-refuses"
    return "in-library"
