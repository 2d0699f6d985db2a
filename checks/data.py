"""The local data is there, parses, and has the columns that the job reads."""

from collections.abc import Iterator

from preflight.core.edits import AnyEdit, TrainerArgument
from preflight.core.findings import Finding, flagged, passed, skipped, unknown
from preflight.core.plugins import check
from preflight.core.text import closest, count, listing
from preflight.facts.disk import DataFiles
from preflight.facts.inputs import Columns, Data, DataPlan, DataSource, Sample
from preflight.facts.request import Environ, Options

MOST_FAULTS = 3  # the shards of one set tend to share theirs


@check("data")
def data(plan: DataPlan, data: Data, named: DataFiles | None, options: Options, environ: Environ) -> Iterator[Finding]:
    """The local data is there, parses, and has the columns that the job reads."""
    for problem in plan.problems:
        yield flagged(problem.summary, certain=problem.certain, cause=problem.cause, fix=problem.fix)

    # What `model-files` finds of the files that flags name stays its own, so that skipping it is enough.
    told = set()
    if named and (options.wants("model-files") or "model-files" in options.skip):
        told = {damage.path for damage in (*named.damage, *named.doubtful)}
    faults: list[Finding] = []
    for source, sample in data.samples:
        name = environ.shown(sample.path)
        if sample.fault is None:
            of_source = [each for owner, each in data.samples if owner == source]
            leader = data.leader_of(source)
            if sample is of_source[0]:
                faults += _lacking_columns(source, of_source, leader, name)
            if leader and sample is not leader:
                faults += _further_columns(source, sample, leader, environ)
            faults += _lacking_values(source, sample, name)
        elif sample.path not in told:
            faults.append(_bad_file(source, sample, f"{name} {sample.fault.detail}"))
    faults.sort(key=lambda fault: -fault.status.severity)
    yield from faults[:MOST_FAULTS]

    if faults or plan.problems or any(sample.fault for _, sample in data.samples):
        return
    yield _in_order(data)


def _bad_file(source: DataSource, sample: Sample, summary: str) -> Finding:
    cause = "Each rank would stop as it loads its data." if source.certain else "If the job loads it so, it would stop."
    return flagged(summary, certain=source.certain, cause=cause, fix=sample.advice, data={"path": str(sample.path)})


def _lacking_columns(source: DataSource, samples: list[Sample], leader: Sample | None, name: str) -> Iterator[Finding]:
    """Report the first reader that finds none of its choices in any of a source's files."""
    for need in source.columns:
        files = list(samples)
        if not need.in_every_row:  # then it may do with the None that the loader gives for a column of the first file
            if leader is None:
                continue
            files.append(leader)
        if any(sample.columns is None for sample in files):
            continue
        present = list(dict.fromkeys(column for sample in files for column in sample.columns or ()))
        if need.is_met_by(present):
            continue
        nearest = max(need.choices, key=lambda choice: len(set(choice) & set(present)))
        lacking = [column for column in nearest if column not in present]
        wanted = ", or ".join(listing(choice) for choice in need.choices[:3] if not choice[0].endswith("_ids"))
        cause = f"{need.reader} reads {wanted}. The file has {listing(map(repr, present))}."
        details = {"path": str(samples[0].path), "columns": present, "lacking": lacking}
        if not need.in_every_row and files[-1].may_have_more:
            summary = f"the start of {name} has no column {' or '.join(lacking)}"
            cause += " The rest was not read, and one row there that has the column would do."
            yield unknown(summary, cause=cause, fix="pass --smoke", data=details)
            return
        is_long_json = not files[-1].whole and not {".json", ".jsonl"}.isdisjoint(files[-1].path.suffixes)
        if is_long_json and not need.in_every_row:
            cause += " Of JSON Lines, load_dataset takes only the columns of the first 10 MiB."
        yield flagged(
            f"{name} has no column {' or '.join(lacking)}",
            certain=source.certain and need.certain,
            cause=cause,
            fix=_column_fix(need, lacking[0], samples[0], present),
            data=details,
        )
        return


def _further_columns(source: DataSource, sample: Sample, leader: Sample, environ: Environ) -> Iterator[Finding]:
    """Report a file that has a column which the first file of its load lacks."""
    if not source.columns_from or source.streams or leader.columns is None or leader.may_have_more:
        return
    further = [column for column in sample.columns or () if column not in leader.columns]
    if further:
        name, first = environ.shown(sample.path), environ.shown(leader.path)
        yield flagged(
            f"{name} has the column {further[0]!r}, which {first} lacks",
            certain=source.certain,
            cause=f"load_dataset takes its columns from the start of {first}, and stops at a file that has others.",
            fix=f"Remove {listing(map(repr, further), 3)} from {name}, or load each file by itself.",
            data={"path": str(sample.path), "further": further},
        )


def _column_fix(need: Columns, lacking: str, sample: Sample, present: list[str]) -> list[str | AnyEdit]:
    if len(present) == 1 and any(mark in present[0] for mark in ";\t|"):
        return ["Its fields seem to have another separator. Save it with commas, or give the loader that `sep`."]
    by_plain_name = {column.strip().lower(): column for column in present}
    near = by_plain_name.get(closest(lacking.lower(), by_plain_name, 0.7) or "")
    fix: list[str | AnyEdit] = [f"Rename {near!r} to {lacking!r}." if near else "Rename or build the columns before."]
    first_row = sample.rows[0][1] if sample.rows else {}
    texts = [column for column, value in first_row.items() if isinstance(value, str)]
    if need.argument and len(texts) == 1:
        fix += ["Or name the one that holds the text:", TrainerArgument(need.argument, texts[0])]
    if need.advice:
        fix.append(need.advice)
    return fix


def _lacking_values(source: DataSource, sample: Sample, name: str) -> Iterator[Finding]:
    """Report the first row that has no value where a trainer reads one from every row."""
    for need in source.columns:
        usable = [choice for choice in need.choices if set(choice) <= set(sample.columns or ())]
        if not need.in_every_row or len(usable) != 1:
            continue
        by_key = source.loader.startswith("json.")  # the rows are Python's dicts, which no loader has filled up
        effect = "would stop there with a KeyError" if by_key else "would get None for it, and stop at that row"
        for place, row in sample.rows:
            for column in usable[0]:
                is_lacking = column not in row if by_key else row.get(column) is None
                if is_lacking:
                    yield flagged(
                        f"{name} has no {column} on {place}",
                        certain=by_key and source.certain and need.certain,  # else the row may never be read
                        cause=f"{need.reader} {effect}.",
                        fix="Mend or remove that row.",
                    )
                    return


def _in_order(data: Data) -> Finding:
    """Say how much was read."""
    samples = list({sample.path: sample for _, sample in data.samples}.values())
    if not samples:
        return skipped("the job is not seen to load local data")
    files = count(len(samples) + data.unopened, "data file")
    rows = sum(len(sample.rows) for sample in samples)
    whole = not data.unopened and all(sample.whole for sample in samples)
    details = {"files": len(samples) + data.unopened, "rows_read": rows, "whole": whole}
    if whole:
        return passed(f"{files}, read in full", data=details)
    if rows:
        return passed(f"{files}; only the start was read ({rows:,} rows)", data=details)
    return passed(f"{files} found; the rows were not read", data=details)
