"""Where the job's huggingface_hub keeps and fetches models [huggingface_hub constants.py, utils/_auth.py]."""

import re
from collections.abc import Mapping
from dataclasses import field
from pathlib import Path

from preflight.facts.model import HubAnswer
from preflight.facts.request import Environ, Options
from preflight.files import BadFile, read_text
from preflight.plugins import Unavailable
from preflight.records import dataclass

# Most binding first, with the versions of transformers that honour each [transformers utils/hub.py].
CACHE_VARIABLES = (
    ("TRANSFORMERS_CACHE", (0,), (5,)),
    ("PYTORCH_TRANSFORMERS_CACHE", (0,), (5,)),
    ("PYTORCH_PRETRAINED_BERT_CACHE", (0,), (5,)),
    ("HF_HUB_CACHE", (4, 36), (999,)),
    ("HUGGINGFACE_HUB_CACHE", (0,), (999,)),
)


def is_true(value: object) -> bool:
    return str(value).upper() in ("1", "ON", "YES", "TRUE")


def is_hub_id(name: str) -> bool:
    """As validate_repo_id."""
    shaped = re.fullmatch(r"(\b[\w.-]{1,96}\b/)?\b[\w.-]{1,96}\b", name, re.ASCII)
    return bool(shaped) and "--" not in name and ".." not in name and not name.endswith(".git")


def repository_folder(cache: Path, name: str, kind: str = "models") -> Path:
    return cache / f"{kind}--{name.replace('/', '--')}"


@dataclass(frozen=True)
class HubSettings:
    environ: Environ  # with the ranks' variables
    transformers: tuple[int, ...] | None = None
    cache_dir: str | None = None  # given to from_pretrained
    own_token: str | None = field(default=None, repr=False)  # likewise
    other_hub: str | None = None  # where its framework fetches from instead, as in "ModelScope"

    @property
    def env(self) -> Mapping[str, str]:
        return self.environ.variables

    @property
    def endpoint(self) -> str:
        return self.env.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")

    def forbids(self, name: str, options: Options, *, dataset: bool = False) -> HubAnswer | None:
        """The answer for a repository that is not to be asked about, because the job is offline or we are."""
        switches = ("HF_DATASETS_OFFLINE",) * dataset + ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")
        if is_true(self.env.get(switch := next(filter(self.env.get, switches), ""))):
            return HubAnswer(name=name, outcome="offline", detail=switch)
        return HubAnswer(name=name, outcome="unasked", detail="--offline is set") if options.offline else None

    @property
    def home(self) -> Path:
        return self.expand(self.environ.hugging_face_home)

    def caches(self) -> list[Path]:
        """The cache that the job uses, and then those where its user may have left a model."""
        version = self.transformers
        honoured = [name for name, since, until in CACHE_VARIABLES if version is None or since <= version < until]
        places = [self.cache_dir, *map(self.env.get, honoured), str(self.home / "hub")]
        places += [*(self.env.get(name) for name, _, _ in CACHE_VARIABLES), str(self.home), "~/.cache/huggingface/hub"]
        return list(dict.fromkeys(self.expand(place) for place in places if place))

    def token(self) -> tuple[str, str]:
        """The token that the job sends, and where it is from; both empty if there is none."""
        if self.own_token:
            return self.own_token, "the job's arguments"
        return ("", "") if is_true(self.env.get("HF_HUB_DISABLE_IMPLICIT_TOKEN")) else self.stored_token()

    def stored_token(self) -> tuple[str, str]:
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            if token := "".join(self.env.get(name, "").split()):
                return token, name
        path = self.expand(self.env.get("HF_TOKEN_PATH", str(self.home / "token")))
        try:
            token = "".join(read_text(path).split())
        except (BadFile, Unavailable):
            token = ""
        return token, "the saved login" if token else ""

    def expand(self, text: str) -> Path:
        """As expanduser and expandvars would in the job."""
        text = self.environ.expand_user(text)
        return self.environ.path(re.sub(r"\$(\w+)|\$\{(\w+)\}", lambda m: self.env.get(m[1] or m[2], m[0]), text))
