"""A report with every status, and one that holds awkward text everywhere."""

from dataclasses import replace

from preflight import Report, failed, passed, skipped, unknown, warned

AWKWARD = "a \"b\" 'c' \\ <d> & ]]> | e\nf\r\x1b[31m\x00\x85\u2028\udc80\uffff é"


FINDINGS = (
    passed("fine", check="shm", data={"free": 5, "name": "x", "known": True}),
    failed("64 MiB free", check="shm", cause="SIGBUS", fix="Do:\n  df | tail", fault="environment", data={"free": 64}),
    failed("GPU 5 is lost", check="gpu-health", fix="reboot", fault="node"),
    warned("1 rank is alive", check="stale-processes", fix="clean", notes=("a note",)),
    unknown("no model", check="gpu-memory", fix="pass --model"),
    passed("free", check="port"),
    replace(skipped("no ports"), check="infiniband"),
)


REPORT = Report(findings=FINDINGS, host="gpu01", seconds=0.25)


def holding(text):
    finding = failed(text, check=text, cause=text, fix=text, notes=(text,), data={text: 1.5, "hosts": [text]})
    return Report(findings=(finding,), host=text)
