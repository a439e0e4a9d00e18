import gzip
import io
import os
import re
import tarfile
import zipfile

import polars as pl
import pytest

from audit_lib import files
from audit_lib.errors import AuditError
from audit_lib.evidence import archives, limits
from audit_lib.evidence.collect import collect, find, read_all
from audit_lib.files import Cache, write_whole

POINTS = b"concurrency,output_tokens_per_s\n8,1000\n"


def zipped(members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def tarred(members, mode="w:gz"):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=mode) as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return data.getvalue()


def read(folder, files):
    for name, content in files.items():
        write_whole(folder / "in" / name, content)
    return {file.name.removeprefix("in/"): file for file in collect([folder / "in"]).files}


@pytest.mark.parametrize(
    "content",
    [
        POINTS,
        gzip.compress(POINTS),
        zipped({"a/b.txt": POINTS, "__MACOSX/a/._b.txt": b"x"}),
        tarred({"b": POINTS}),
        tarred({"b": POINTS}, "w:xz"),
        zipped({"inner": tarred({"b.gz": gzip.compress(POINTS)})}),
    ],
    ids=["plain", "gzip", "zip", "tgz", "txz", "nested"],
)
def test_a_file_is_known_by_content_in_any_wrapping(tmp_path, content):
    (file,) = read(tmp_path, {"misnamed.log": content}).values()
    assert file.kind == "benchmark"
    assert file.records[0].headline()["points"][0]["output_tokens_per_s"] == 1000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    "pasted",
    [
        "Voilà:\n```json\n@\n```\nThanks",
        "// run 3\r\n@",
        "[me@gpu ~]$ curl localhost/x\n@[me@gpu ~]$ ",
        "HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n@",
        "  % Total\n\r  0  0 --:--:-- --:--:--     0@\r100 415 --:--:-- --:--:-- 40.5M\n",
    ],
)
def test_pasted_json_reads_as_the_plain_file_does(tmp_path, pasted, encoding):
    row = '{"backend": "sglang", "max_concurrency": 8, "completed": 9, "output_throughput": 1000}'
    text = re.sub("@(?!gpu)", row, pasted)
    (file,) = read(tmp_path, {"a": text.encode(encoding)}).values()
    assert (file.problem, file.warnings) == (None, ())
    assert file.records[0].headline()["points"][0]["output_tokens_per_s"] == 1000


def test_bad_files_are_explained_and_the_rest_is_read(tmp_path):
    files = read(tmp_path, {"a": b"", "b": b"hello", "c": b"7z\xbc\xaf..", "d": POINTS})
    assert "empty" in files["a"].problem
    assert "not a format" in files["b"].problem
    assert "7-Zip" in files["c"].problem
    assert files["d"].problem is None


def test_a_copy_counts_once_even_gzipped(tmp_path):
    files = read(tmp_path, {"a": POINTS, "b": POINTS, "c": gzip.compress(POINTS)})
    assert [bool(file.records) for file in files.values()] == [True, False, False]
    assert "same content as in/a" in files["c"].warnings[0]


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_an_archive_cannot_choose_where_it_is_written(tmp_path, pack):
    outside = tmp_path / "outside"
    (tmp_path / "in").write_bytes(pack({"../../outside": POINTS, str(outside): POINTS + b"9,9"}))
    cache = Cache(tmp_path / "cache")
    evidence = read_all(find([tmp_path / "in"]), cache)
    assert [file.kind for file in evidence.files] == ["benchmark"] * 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "in"]
    assert [path.name[:5] for path in cache.folder.iterdir()] == ["file-"]


def test_a_cut_archive_gives_its_whole_members(tmp_path):
    archive = tarred({"a": POINTS, "b": os.urandom(400_000)})
    files = read(tmp_path, {"t": archive[:200_000]})
    assert files["t/a"].kind == "benchmark"
    assert "cut off" in files["t"].problem


def test_nesting_is_bounded(tmp_path):
    content = POINTS
    for _ in range(limits.ARCHIVE_DEPTH + 1):
        content = zipped({"z": content})
    (file,) = read(tmp_path, {"z": content}).values()
    assert "inside 3 others" in file.problem


@pytest.mark.parametrize("pack", [gzip.compress, lambda data: zipped({"a": data})])
def test_unpacked_size_is_bounded(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 10_000)
    (file,) = read(tmp_path, {"bomb": pack(b"0" * 20_000)}).values()
    assert "unpacks to more than" in file.problem


def test_files_of_one_name_are_told_apart_and_link_loops_end(tmp_path):
    for node in "ab":
        write_whole(tmp_path / node / "server.log", node)
    (tmp_path / "a" / "loop").symlink_to(tmp_path / "a")
    assert [f.name for f in find([tmp_path / "*" / "*.log"])] == ["a/server.log", "b/server.log"]
    assert [f.name for f in find([tmp_path / "a"])] == ["a/server.log"]


def test_changed_content_is_never_answered_from_the_cache(tmp_path):
    path, cache, rates = tmp_path / "p.csv", Cache(tmp_path / "cache"), []
    for content in (POINTS, POINTS.replace(b"1000", b"2000")):
        path.write_bytes(content)
        os.utime(path, (0, 0))
        (file,) = read_all(find([path], cache), cache).files
        rates.append(file.records[0].headline()["points"][0]["output_tokens_per_s"])
    assert rates == [1000, 2000]


def test_the_cache_computes_once_and_mends_a_damaged_entry(tmp_path):
    cache = Cache(tmp_path)
    assert [cache.remember("k", lambda n=n: n) for n in (1, 2)] == [1, 1]
    (tmp_path / "k").write_bytes(b"\x80junk")
    assert cache.remember("k", lambda: 3) == 3


def test_a_full_disk_fails_the_audit_and_blames_no_file(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(archives, "unpack", full)
    with pytest.raises(AuditError, match="disk filled"):
        read(tmp_path, {"z": zipped({"a": POINTS})})


def test_a_full_disk_leaves_the_earlier_file_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    write_whole(tmp_path / "audit.json", "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_whole(tmp_path / "audit.json", "new")
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == {"audit.json": "old"}


def test_a_large_frame_comes_back_whole_from_the_cache(tmp_path):
    rows = pl.select(n=pl.int_range(700_001)).with_columns(pair=pl.concat_list("n", pl.lit(None)))
    assert rows.estimated_size() > 3 * files._SLICE_BYTES
    Cache(tmp_path).remember("rows", lambda: {"rows": rows})
    assert Cache(tmp_path).remember("rows", dict)["rows"].equals(rows)
