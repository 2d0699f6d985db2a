"""Makes a fact of what the hook saw of whether the job learns."""

from preflight.facts.smoke import Learning, Update
from preflight.smoke.transcript import Transcript, batch_of


def learning(transcript: Transcript) -> Learning:
    lead = transcript.lead()
    lengths = {}
    for rank, process in enumerate(transcript.ranks()):
        loaders = process.events["loader"]
        if loaders and loaders[0]["batches"] is not None and not process.events["uneven"]:
            lengths[rank] = loaders[0]["batches"]
    return Learning(
        batches=tuple(batch_of(event) for event in transcript.all("batch") if event["learns"]),
        losses=tuple(event["value"] for event in lead.events["loss"]),
        updates=tuple(Update(*(event[name] for name in Update._fields)) for event in transcript.all("update")),
        has_optimizer=bool(lead.events["optimizer"]),
        generates=bool(lead.events["generated"]),
        tokenised=_tokenised(transcript),
        loader_lengths=lengths,
    )


def _tokenised(transcript: Transcript) -> tuple[tuple[int, int], ...]:
    """Return the tokens that each row keeps and loses: to the tokenizer, or to TRL, which cuts it later."""
    arguments = transcript.lead().last("arguments")
    limit = arguments.get("max_length") or arguments.get("max_seq_length")
    if arguments.get("packing"):
        return ()
    rows = []
    for event in transcript.all("tokenised"):
        for at, tokens in enumerate(event["kept"]):
            kept = min(tokens, limit) if isinstance(limit, int) and event["by_trl"] else tokens
            rows.append((kept, event["lost"][at] + tokens - kept))
    return tuple(rows)
