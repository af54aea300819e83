import pytest
from typer.testing import CliRunner

import foldspeed as fs
from foldspeed.cli import app
from foldspeed.data import download, server
from foldspeed.protein.residues import decode
from tests.support.servers import MMseqs, archive, serving

A, B = "MKTAYIAK", "GSHMLEDP"


@pytest.fixture(autouse=True)
def _quick_and_fresh(monkeypatch, tmp_path):
    monkeypatch.setattr(server, "PAUSE", (0, 0))
    monkeypatch.setattr(download, "PAUSE", 0)
    monkeypatch.setenv("FOLDSPEED_CACHE", str(tmp_path / "cache"))


def rows(alignment):
    return [decode(row) for row in alignment.rows]


def status(*names):
    return [{"status": name} for name in names]


def test_it_waits_out_limits_queues_and_faults_and_asks_once_for_each_protein():
    script = {
        "/ticket/msa": [*status("RATELIMIT", "UNKNOWN"), (b"", 429, None), (b"<html>", 200, None), (b"", 503, None)],
        "/ticket/t": status("PENDING", "RUNNING", "UNKNOWN"),
        "/result": [lambda whole: (whole, 200, 50), lambda whole: whole[:-20], lambda whole: whole[:-4]],
    }
    with serving(stand_in := MMseqs(script, hits="102\t4faz_C\t0.4\n")) as url:
        client = server.Server(url, "mmseqs2_uniref_env")
        (first, none), (_, hits) = client.search([A, B])
        assert rows(first) == [A, "W" + A[1:], A, "E" + A[1:]] and (none, hits) == ("", "102\t4faz_C\t0.4\n")
        assert rows(server.Server(url + "/", "mmseqs2_uniref_env").search(["WW", B])[1][0])[0] == B
        for order in ([A, B], [B, A]):
            assert [rows(x) for x in client.pair(order)] == [[x, "P" + x[1:]] for x in order]
        assert len(server.Server(url, "mmseqs2_uniref").search([A])[0][0].rows) == 2
        server.Server(url, "mmseqs2_uniref_env_envpair", complete=True).pair([A, B])
    assert not any(script.values())
    assert stand_in.submitted == [
        *(("env", [A, B]), ("env", ["WW"]), ("pairgreedy", [B, A])),
        *(("all", [A]), ("paircomplete-env", [B, A])),
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"script": {"/ticket/msa": status("MAINTENANCE")}}, "under maintenance"),
        ({"script": {"/ticket/t": status("ERROR")}}, "answered ERROR"),
        ({"script": {"/ticket/t": status("PENDING") * 10**4}}, "still answers PENDING after 0.2 s.*--alignments"),
        ({"script": {"/ticket/msa": status("RATELIMIT") * 10**4}}, "still answers RATELIMIT"),
        ({"script": {"/ticket/msa": [(b"", 404, None)]}}, "HTTP 404"),
        ({"script": {"/result": [lambda whole: (whole, 200, 50)] * 5}}, "no usable reply"),
        ({"script": {"/result": [lambda whole: whole[:100]] * 5}}, "cut short"),
        ({"change": lambda files: files | {"../../evil": "x"}}, "unsafe entry '../../evil'"),
        ({"change": lambda files: files | {"uniref.a3m": files["uniref.a3m"].partition("\0")[2]}}, "chain 2, GSHM"),
        ({"change": lambda files: files | {"uniref.a3m": files["uniref.a3m"].replace(A, B)}}, "chain 1, MKTA"),
    ],
)
def test_a_failure_names_the_server_and_caches_nothing(settings, message, tmp_path):
    with serving(MMseqs(**settings)) as url, pytest.raises(fs.FoldspeedError, match=f"{url}.*{message}"):
        server.Server(url, "mmseqs2_uniref_env", patience=0.2 if "still" in message else 60).search([A, B])
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} == {".lock"}


def test_a_stored_search_is_read_and_a_damaged_one_is_made_again(tmp_path):
    client = server.Server("http://127.0.0.1:1", "mmseqs2_uniref")  # It is never asked.
    (folder := tmp_path / "cache/searches-1").mkdir(parents=True, exist_ok=True)
    (folder / "5d6f78038f5395cd12f09de61761762d61c6d9e46684a8a996f7a691dc9e77b6.json").write_text(
        '[">101\\nMKT\\n>hit\\nMRT\\n", ""]'
    )
    assert rows(client.search(["MKT"])[0][0]) == ["MKT", "MRT"]
    with serving(stand_in := MMseqs()) as url:
        (client := server.Server(url, "mmseqs2_uniref")).search([A])
        client.cache.path("all", A).write_text('[">101')
        assert rows(client.search([A])[0][0])[0] == A and len(stand_in.submitted) == 2


FILES = {"params_model_1.npz": b"1" * 3000, "./params_model_2_multimer_v3.npz": b"2" * 3000, "LICENSE": b"CC"}
TAR = archive(FILES | {"params_model_1_multimer_v2.npz": b"old", "other.sh": b"x"}, "w")


def host(data, asked, most=None, honours_ranges=True):
    def answer(_, __, headers):
        asked.append(start := int(headers.get("Range", "bytes=0-")[6:-1]))
        if start and honours_ranges:
            return (data[start:], 206, most) if start < len(data) else (b"", 416, None)
        return data, 200, None if start else most

    return answer


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_the_download_says_what_it_is_resumes_and_is_kept(tmp_path, honours_ranges):
    with serving(host(TAR, asked := [], 2500, honours_ranges)) as url:
        results = [CliRunner().invoke(app, ["download", "--url", url]) for _ in range(2)]
    assert [x.exit_code for x in results] == [0, 0] and "5.3 GB, licence CC BY 4.0" in results[0].stdout
    assert asked == (list(range(0, len(TAR), 2500)) if honours_ranges else [0, 2500])
    found = {x.name: x.read_bytes() for x in (tmp_path / "cache/params").glob("[pLo]*")}
    assert found == {name.removeprefix("./"): content for name, content in FILES.items()}


def test_a_download_that_gave_up_goes_on_in_the_next_run(tmp_path):
    replies = [(TAR, 200, 4000), *[(b"", 503, None)] * 9]
    with serving(lambda *_: replies.pop(0)) as url, pytest.raises(fs.FoldspeedError, match=r"HTTP 503.*again"):
        download.download(tmp_path, url)
    with serving(host(TAR, asked := [])) as url:
        assert (download.download(tmp_path, url) / "LICENSE").read_bytes() == b"CC" and asked == [4000]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TAR[:5000], "end of data"),
        (TAR[:3584], "cut short"),
        (archive(FILES | {"../params_model_3.npz": b"x"}, "w"), "unsafe entry"),
        (b"<html>Sign in</html>" * 99, "cannot be used"),
    ],
    ids=["within a file", "between files", "unsafe", "no archive"],
)
def test_a_bad_archive_leaves_nothing(tmp_path, data, message):
    with serving(host(data, [])) as url, pytest.raises(fs.FoldspeedError, match=message):
        download.download(tmp_path, url)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == [".lock"]
