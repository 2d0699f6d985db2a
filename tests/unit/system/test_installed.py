"""Finding plugins among installed packages."""

from preflight.system.installed import entry_points


def test_damaged_metadata_hides_no_other_package(tmp_path, monkeypatch):
    contents = {"a": b"[trial]\nno equals sign\n", "b": b"\xff\xfe", "c": b"[trial]\nours = site.checks : lustre [x]\n"}
    for name, content in contents.items():
        (tmp_path / f"{name}-1.dist-info").mkdir()
        (tmp_path / f"{name}-1.dist-info/entry_points.txt").write_bytes(content)
    monkeypatch.syspath_prepend(tmp_path)
    assert entry_points("trial") == {"ours": "site.checks:lustre"}
