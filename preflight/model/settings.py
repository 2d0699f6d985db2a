"""Where the job's huggingface_hub keeps and fetches models [huggingface_hub constants.py, utils/_auth.py]."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from preflight.facts.model import HubAnswer
from preflight.facts.request import Environ, Options
from preflight.system.files import read_if_possible

# Most binding first, with the versions of transformers that honour each [transformers utils/hub.py].
CACHE_VARIABLES = (
    ("TRANSFORMERS_CACHE", (0,), (5,)),
    ("PYTORCH_TRANSFORMERS_CACHE", (0,), (5,)),
    ("PYTORCH_PRETRAINED_BERT_CACHE", (0,), (5,)),
    ("HF_HUB_CACHE", (4, 36), (999,)),
    ("HUGGINGFACE_HUB_CACHE", (0,), (999,)),
)
# These decide who gets the token, who may read it on its way, and which file is sent as one.
ROUTE_VARIABLES = (
    "HF_ENDPOINT", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE",
    "SSL_CERT_DIR", "HF_TOKEN_PATH",
)  # fmt: skip
USUAL_ENDPOINT = "https://huggingface.co"
SAVED_LOGIN = "the saved login"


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
    user_variables: Mapping[str, str] = field(default_factory=dict, repr=False)  # before any script or project's file
    computed: tuple[str, ...] = ()  # variables that the script sets to values which were not seen

    @property
    def env(self) -> Mapping[str, str]:
        return self.environ.variables

    @property
    def endpoint(self) -> str:
        return self.env.get("HF_ENDPOINT", USUAL_ENDPOINT).rstrip("/")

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
        token = "".join(read_if_possible(self._token_path()).split())
        return token, SAVED_LOGIN if token else ""

    def foreign_route(self) -> str:
        """A variable that steers requests and that only the script or a project's file sets; empty if there is none."""
        for name, value in self.env.items():
            if name.upper() not in ROUTE_VARIABLES or not value or value == self.user_variables.get(name):
                continue
            if name != "HF_ENDPOINT" or self.endpoint != USUAL_ENDPOINT or name in self.user_variables:
                return name
        return ""

    def unseen_route(self) -> str:
        """A variable that steers requests and that the script computes; empty if there is none."""
        return next((name for name in self.computed if name.upper() in ROUTE_VARIABLES), "")

    def withheld(self) -> str:
        """Why we don't send the credential that the job will; empty if we do, or if it has none."""
        token, source = self.token()
        if (token or "@" in self.endpoint) and (name := self.foreign_route()):
            return f"only the job's files set {name}, so no token was sent; export it to allow that"
        if self.env.get("HF_OIDC_RESOURCE") and not self.own_token:
            return "the job gets its token by OIDC as it starts"
        if source == SAVED_LOGIN and self._will_be_renewed(token):
            return "the saved login has expired, and the job will renew it"
        return ""

    def _token_path(self) -> Path:
        return self.expand(self.env.get("HF_TOKEN_PATH", str(self.home / "token")))

    def _will_be_renewed(self, token: str) -> bool:
        """Whether this is an expired browser login. To renew it ourselves would rewrite the user's files."""
        import configparser

        logins = configparser.ConfigParser(interpolation=None)
        try:
            logins.read_string(read_if_possible(self._token_path().parent / "stored_tokens"))
            for login in logins.values():
                if login.get("hf_token") == token and login.get("refresh_token"):
                    return float(login.get("expires_at", "inf")) < time.time() + 60
        except (configparser.Error, ValueError):
            pass
        return False

    def expand(self, text: str) -> Path:
        """As expanduser and expandvars would in the job."""
        text = self.environ.expand_user(text)
        return self.environ.path(re.sub(r"\$(\w+)|\$\{(\w+)\}", lambda m: self.env.get(m[1] or m[2], m[0]), text))
