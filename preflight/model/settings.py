"""Where the job's huggingface_hub keeps and fetches models [huggingface_hub constants.py, utils/_auth.py]."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from preflight.facts.model import HubAnswer
from preflight.facts.request import Environ, Options
from preflight.knowledge import versions
from preflight.system.files import read_if_possible

# Most binding first [transformers utils/hub.py].
OLD_CACHE_VARIABLES = ("TRANSFORMERS_CACHE", "PYTORCH_TRANSFORMERS_CACHE", "PYTORCH_PRETRAINED_BERT_CACHE")
CACHE_VARIABLES = (*OLD_CACHE_VARIABLES, "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")
# These decide who gets the token, who may read it on its way, and which file is sent as one.
ROUTE_VARIABLES = (
    "HF_ENDPOINT", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE",
    "SSL_CERT_DIR", "HF_TOKEN_PATH",
)  # fmt: skip
USUAL_ENDPOINT = "https://huggingface.co"
SAVED_LOGIN = "the saved login"


def is_true(value: object) -> bool:
    """Whether huggingface_hub takes a variable's value for true."""
    return str(value).upper() in ("1", "ON", "YES", "TRUE")


def is_hub_id(name: str) -> bool:
    """Whether the Hub would take this for a repository's name [huggingface_hub validate_repo_id]."""
    shaped = re.fullmatch(r"(\b[\w.-]{1,96}\b/)?\b[\w.-]{1,96}\b", name, re.ASCII)
    return bool(shaped) and "--" not in name and ".." not in name and not name.endswith(".git")


def repository_folder(cache: Path, name: str, kind: str = "models") -> Path:
    return cache / f"{kind}--{name.replace('/', '--')}"


@dataclass(frozen=True)
class HubSettings:
    """What decides the job's cache, endpoint and token."""

    environ: Environ  # with the ranks' variables
    transformers: versions.Stored | None = None
    cache_dir: str | None = None  # given to from_pretrained
    own_token: str | None = field(default=None, repr=False)  # likewise
    other_hub: str | None = None  # where its framework fetches from instead, as in "ModelScope"
    weights_file: str | None = None  # what its framework loads, beside transformers' usual files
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
        switches = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
        if dataset:
            switches.insert(0, "HF_DATASETS_OFFLINE")
        switches = [switch for switch in switches if self.env.get(switch)]  # the first that is set decides
        if switches and is_true(self.env[switches[0]]):
            return HubAnswer(name=name, outcome="offline", detail=switches[0])
        if options.offline:
            return HubAnswer(name=name, outcome="unasked", detail="--offline is set")
        return None

    @property
    def home(self) -> Path:
        return self.expand(self.environ.hugging_face_home)

    def caches(self) -> list[Path]:
        """The cache that the job uses, and then those where its user may have left a model."""
        used = [self.cache_dir, *map(self.env.get, self._honoured_cache_variables()), str(self.home / "hub")]
        others = [*map(self.env.get, CACHE_VARIABLES), str(self.home), "~/.cache/huggingface/hub"]
        return list(dict.fromkeys(self.expand(place) for place in (*used, *others) if place))

    def _honoured_cache_variables(self) -> list[str]:
        """Those that the job's transformers reads. With an unseen version, any that is set may be the one."""
        ignored: list[str] = []
        if versions.IGNORES_OLD_CACHE_VARIABLES.surely_holds_for(self.transformers):
            ignored += OLD_CACHE_VARIABLES
        if not versions.READS_HF_HUB_CACHE.holds_for(self.transformers):
            ignored.append("HF_HUB_CACHE")
        return [name for name in CACHE_VARIABLES if name not in ignored]

    def token(self) -> tuple[str, str]:
        """The token that the job sends, and where it is from; both empty if there is none."""
        if self.own_token:
            return self.own_token, "the job's arguments"
        if is_true(self.env.get("HF_HUB_DISABLE_IMPLICIT_TOKEN")):
            return "", ""
        return self.stored_token()

    def stored_token(self) -> tuple[str, str]:
        """The token in a variable or in the saved login, and which of these it is from."""
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            if token := "".join(self.env.get(name, "").split()):
                return token, name
        token = "".join(read_if_possible(self._token_path()).split())
        if not token:
            return "", ""
        return token, SAVED_LOGIN

    def foreign_route(self) -> str:
        """A variable that steers requests and that only the script or a project's file sets; empty if there is none."""
        for name, value in self.env.items():
            if name.upper() not in ROUTE_VARIABLES or not value or value == self.user_variables.get(name):
                continue
            names_usual_endpoint = name == "HF_ENDPOINT" and self.endpoint == USUAL_ENDPOINT
            if not names_usual_endpoint or name in self.user_variables:
                return name
        return ""

    def unseen_route(self) -> str:
        """A variable that steers requests and that the script computes; empty if there is none."""
        return next((name for name in self.computed if name.upper() in ROUTE_VARIABLES), "")

    def withheld(self) -> str:
        """Why we don't send the credential that the job will; empty if we do, or if it has none."""
        token, source = self.token()
        has_credential = bool(token) or "@" in self.endpoint
        name = self.foreign_route()
        if has_credential and name:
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
        """Expand ~ and variables in a path, as expanduser and expandvars would in the job."""

        def value_of(variable: re.Match[str]) -> str:
            return self.env.get(variable[1] or variable[2], variable[0])

        text = self.environ.expand_user(text)
        return self.environ.path(re.sub(r"\$(\w+)|\$\{(\w+)\}", value_of, text))
