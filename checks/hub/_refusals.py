"""For `hub`: why the Hub doesn't give or take a repository, in words."""

from typing import NamedTuple

from preflight.core.edits import AnyEdit, Variable
from preflight.facts.model import HubAnswer

TRANSIENT = ("unreachable", "limited")  # these may clear, and the libraries try again for a while


class HubRefusal(NamedTuple):
    summary: str
    cause: str
    fix: list[str | AnyEdit]


def explain_refusal(answer: HubAnswer, tool: str, kind: str = "model", *, upload: bool = False) -> HubRefusal:
    """Explain an answer. `tool` is the Hub's command line, and `kind` is "model" or "dataset"."""
    name = answer.name
    host = answer.endpoint
    login = "  hf auth login" if tool == "hf" else f"  {tool} login"
    token = f"The token is from {answer.token}." if answer.token else "No token is set."
    if answer.outcome == "offline":
        action = "go online" if upload else "download it"
        return HubRefusal(
            summary=f"the {kind} is not cached, and the job is offline",
            cause=f"{answer.detail} is set.",
            fix=[f"Let the job {action}:", Variable(answer.detail, None)],
        )
    if answer.outcome == "unreachable":
        return HubRefusal(
            summary=f"the {kind} is not cached; {host} is unreachable",
            cause=f"Asking {host} failed: {answer.detail}.",
            fix=[_way_through(answer)],
        )
    if answer.outcome == "limited":
        return HubRefusal(
            summary=f"{host} is limiting your requests",
            cause=f"It answered {answer.detail}, and every rank asks again. {token}",
            fix=["Wait a few minutes."] if answer.token else ["Log in for a higher limit:", login],
        )
    if answer.outcome == "gated":
        page = name if kind == "model" else f"{kind}s/{name}"
        return HubRefusal(
            summary=f"{name} is gated",
            cause=f"The Hub gives it only to accounts that were granted access. {token}",
            fix=[f"Ask for access at https://{host}/{page}, and log in with that account:", login],
        )
    if answer.outcome == "refused":
        right = "write" if upload else "read it"
        return HubRefusal(
            summary=f"{host} refuses {name}",
            cause=f"It answered {answer.detail}. {token}",
            fix=[f"Use a token that may {right}; HF_TOKEN overrules the saved login:", login],
        )
    if answer.outcome == "no-revision":
        return HubRefusal(
            summary=f"{name} has no such revision",
            cause="The Hub knows no such branch, tag or commit.",
            fix=["Correct it."],
        )
    return HubRefusal(
        summary=f"{name} is not on {host}",
        cause=f"The Hub has no such repository, or it is private. {token}",
        fix=["Correct the name, or log in if it is private:", login],
    )


def _way_through(answer: HubAnswer) -> str:
    if answer.obstacle == "certificate":
        return "Name your site's CA bundle in both SSL_CERT_FILE and REQUESTS_CA_BUNDLE."
    if answer.obstacle == "password":
        return "In that password, write # as %23, / as %2F, ? as %3F and @ as %40."
    return "Name a proxy in HTTPS_PROXY, or a mirror in HF_ENDPOINT."
