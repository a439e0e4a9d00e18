import csv
import io
import json
import re
import subprocess
from html.parser import HTMLParser

import polars as pl
import pytest
from markdown_it import MarkdownIt
from pypdf import PdfReader

from audit_lib import AuditError, open_audit
from audit_lib.engagement.history import write_index
from audit_lib.example.server_files import CONFIG
from audit_lib.present.report import proposal
from audit_lib.present.report.masking import Mask
from tests.engagement.helpers import chromium_path, deployment, results

HOSTILE = '=1+1 <script>alert(1)</script> [a](http://b) #panic("x") `c` *d*'
SIMULATED = {"evidence": [], "synthetic": {"bottleneck": "host"}, "targets": {"concurrency": 128}}


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.ids, self.text = set(), [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("href", "src")]
        self.ids |= {value for name, value in attrs if name == "id"}

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    """A report whose judgement was recorded in an earlier, abandoned run."""
    root = tmp_path_factory.mktemp("judged")
    params = deployment(root, **SIMULATED)
    earlier = open_audit(params, out_dir=root)
    for _ in range(2):
        earlier.note("Seen on 192.0.2.7 in /srv/acme/models, at Falcon.")
    earlier.add_item("mine", HOSTILE, reason=HOSTILE, saving=(0.1, 0.3), flags="--page-size 32")
    earlier.add_exhibit("bill", pl.DataFrame({"month": ["May"], "bill": [731]}), "Our own bill")
    earlier.move_item("mine", 1, reason="No risk.")
    earlier.dismiss_item("cuda_graph_batch", reason="Already scheduled.")
    with pytest.raises(AuditError, match="no item 'nope'"):
        earlier.dismiss_item("nope", reason="x")
    with pytest.raises(AuditError, match="reason"):
        earlier.move_item("mine", 2, reason=" ")
    deployment(root, customer=HOSTILE, currency="EUR", report={"mask": "falcon"}, **SIMULATED)
    audit = open_audit(params, out_dir=root)
    assert audit.folder != earlier.folder
    audit.report()
    return audit.folder


def read(folder, name):
    return (folder / name).read_text(encoding="utf-8-sig")


def test_the_report_opens_offline_and_its_links_lead_somewhere(judged):
    page = Parsed(read(judged, "report.html"))
    assert not page.tags & {"script", "link", "iframe"}
    assert all(link.startswith("data:") or link[1:] in page.ids for link in page.links)
    assert sum(link.startswith("data:") for link in page.links) >= 5


def test_a_sentence_that_the_next_one_refers_to_stays_although_a_chart_repeats_it(judged):
    text = " ".join(Parsed(read(judged, "report.html")).text.split())
    assert re.search(r"A placement with no redundant experts [^%]+ plan it\. It takes no", text)


def test_page_one_has_the_answer_and_every_page_says_synthetic(judged):
    pages = [" ".join(p.extract_text().split()) for p in PdfReader(judged / "report.pdf").pages]
    cost = results(judged)["cost"]["cost_per_million_output_tokens"]
    for words in (f"{cost:.2f} EUR", "host CPU", "More GPUs?", '#panic("x")'):
        assert words in pages[0]
    assert all("synthetic" in page.lower() for page in pages)


def test_judgement_survives_a_rerun_and_leaves_the_computed_roadmap_alone(judged):
    found, html = results(judged), read(judged, "report.html")
    assert found["roadmap"][0]["id"] == "cuda_graph_batch"
    assert found["judgement"]["order"][0] == "mine"
    assert "cuda_graph_batch" not in found["judgement"]["order"]
    assert html.count("Seen on") == 1
    assert "Already scheduled." in html
    assert found["judgement"]["combined_saving"] != found["combined_saving"]
    index = write_index(judged.parents[1]).read_text()
    assert found["roadmap"][0]["title"] not in index
    assert html.count(found["roadmap"][0]["title"]) == 1
    flags = found["roadmap"][0]["set_flags"]
    assert not any(f"{flag} {value}" in read(judged, "roadmap.md") for flag, value in flags.items())


def test_the_consultants_own_item_and_exhibit_are_shown_and_marked(judged):
    text = " ".join(Parsed(read(judged, "report.html")).text.split())
    for words in ("20% (10% to 30%), the consultant's estimate", "--page-size 32", "May731"):
        assert words in text
    assert re.search("Our own bill.{0,60}This is the consultant's own work", text)
    first = next(csv.DictReader(io.StringIO(read(judged, "roadmap.csv"))))
    assert (first["saving_expected"], first["flags"]) == ("0.2", "Set: --page-size 32")


def test_a_command_copied_from_the_pdf_or_run_from_the_script_has_every_flag(judged, tmp_path):
    """A stand-in for Python prints the words that the shell gives it."""
    (tmp_path / "python").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "python").chmod(0o755)

    def words(*arguments):
        path = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
        return subprocess.run(
            ["bash", *arguments], env=path, capture_output=True, check=True
        ).stdout

    meant = words("-c", results(judged)["verdict"]["launch"][0]["command"])
    printed = "\n".join(page.extract_text() for page in PdfReader(judged / "report.pdf").pages)
    copied = re.search(r"^python -m sglang.launch_server(.*\\\n)+.*", printed, re.M)[0]
    assert b"--tp-size\n8\n" in meant
    assert words("-c", copied) == words(judged / "commands.sh", "launch") == meant


def test_page_one_shows_the_cautions_of_audit_json_and_no_others(tmp_path):
    params = deployment(tmp_path, targets={"concurrency": 16})
    (tmp_path / "evidence/acme/broken.json").write_text('{"traceEvents": [')
    audit = open_audit(params, out_dir=tmp_path)
    audit.report()
    page_one = read(audit.folder, "report.html").split("</section>")[0]
    (box,) = re.findall(r'class="caution".*?</div>', page_one, re.S)
    shown = [Parsed(line).text for line in re.findall("<li>(.*?)</li>", box)]
    assert shown == results(audit.folder)["cautions"]
    assert any("could not be used" in caution for caution in shown)
    assert any("concurrency of 16 was not measured" in caution for caution in shown)


def test_a_model_and_a_demand_give_a_proposal_with_its_commands(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    asked = {"demand": {"peak_output_tokens_per_s": 5000}, "targets": {"p95_tpot_ms": 50}}
    params = deployment(
        tmp_path,
        evidence=[],
        model={"config": "../config.json"},
        hardware={"gpu": "H200", "price_per_gpu_hour": 2},
        **asked,
    )
    audit = open_audit(params, out_dir=tmp_path)
    audit.report()
    plan, pages = results(audit.folder)["plans"][0], PdfReader(audit.folder / "report.pdf").pages
    first = " ".join(pages[0].extract_text().split())
    monthly = float(f"{plan['gpus'] * 2 * 730:.3g}")
    for words in ("Sizing proposal", f"{plan['gpus']} H200", f"{monthly:,.0f} USD", "benchmark"):
        assert words in first
    assert not re.search("docker logs|kubectl|Unknown", read(audit.folder, "report.html"))
    assert "sglang.launch_server" in read(audit.folder, "commands.sh")


def test_page_one_gives_both_sides_of_a_change_that_wins_one_workload_and_loses_another(tmp_path):
    head = "concurrency,input_len,output_len,input_tokens_per_s,output_tokens_per_s\n"
    before = head + "32,1000,1000,1000,1000\n32,4000,8,20000,40\n"
    (tmp_path / "after.csv").write_text(head + "32,1000,1000,800,800\n32,4000,8,40000,80\n")
    params = deployment(
        tmp_path, sweep=before, changes=[{"name": "b", "evidence": ["../after.csv"]}]
    )
    audit = open_audit(params, out_dir=tmp_path)
    audit.report()
    page_one = read(audit.folder, "report.html").split("</section>")[0]
    assert "output tokens from 4.00 USD to 5.00 USD" in page_one
    assert "input tokens from 0.200 USD to 0.100 USD" in page_one


@pytest.mark.browser
def test_the_report_and_the_index_fit_a_phone(judged):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium_path())
        page = browser.new_page(viewport={"width": 390, "height": 800})
        for path in (judged / "report.html", write_index(judged.parents[1])):
            page.goto(path.as_uri())
            assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_customers_text_stays_text(judged):
    masked = HOSTILE.replace("//b", "//host-")
    assert masked[:40] in Parsed(read(judged, "report.html")).text
    markdown = Parsed(MarkdownIt().render(read(judged, "roadmap.md")))
    assert masked[:40] in markdown.text
    assert not markdown.tags & {"script", "a", "em"}
    first = next(csv.DictReader(io.StringIO(read(judged, "roadmap.csv"))))
    assert first["title"].startswith("'=1+1")


def test_names_are_masked_in_every_output(judged):
    texts = [read(judged, name) for name in ("report.html", "roadmap.md", "audit.json")]
    texts.append("".join(page.extract_text() for page in PdfReader(judged / "report.pdf").pages))
    for text in texts:
        assert not re.search(r"192\.0\.2\.7|/srv/acme|Falcon|server\.log", text)
        assert "Seen on host-" in text


def test_a_long_path_has_one_label_everywhere_and_plain_names_are_masked(tmp_path):
    params = deployment(
        tmp_path, report={"mask_names": True}, changes=[{"name": "b", "evidence": ["../b"]}]
    )
    (tmp_path / "evidence/acme/sweep.csv").unlink()
    (tmp_path / "b").mkdir()
    run = {"backend": "sglang", "max_concurrency": 8, "duration": 100.0, "completed": 64}
    run |= {"total_input_tokens": 64000, "total_output_tokens": 64000, "output_throughput": 640.0}
    for folder, end in (("evidence/acme", "falcon1"), ("b", "falcon2")):
        settings = {"model_path": f"{'weights/' * 12}{end}", "served_model_name": "falcon-chat"}
        settings |= {"tp_size": 8, "download_dir": "falcons", "version": "0.5.9"}
        (tmp_path / folder / "bench.jsonl").write_text(json.dumps(run | {"server_info": settings}))
    audit = open_audit(params, out_dir=tmp_path)
    audit.report()
    (difference,) = results(audit.folder)["changes"][0]["comparison"]["differences"]
    assert {difference["base"], difference["other"]} < {f"path-{n}" for n in range(1, 6)}
    assert difference["base"] != difference["other"]
    for name in ("report.html", "audit.json", "commands.sh"):
        assert not re.search("falcon|weights/", read(audit.folder, name))


def test_masking_leaves_units_versions_and_endpoints_alone():
    mask = Mask({"gpu-7": "host"})
    plain = "1,200 tokens/s/GPU on 0.5.9 from /metrics and /v1/loads, gpu-70, prefill/decode"
    assert mask(plain) == plain
    assert mask("curl http://gpu-7:30000/a/b -o /srv/x, then gpu-7 and C:\\logs\\a") == (
        "curl http://host-1:30000/path-1 -o path-2, then host-1 and path-3"
    )


def test_masking_takes_every_kind_of_path_and_leaves_ours():
    mask = Mask({"acme/r1": "path"})
    ours = "curl http://127.0.0.1:30000/start_profile >/dev/null; ls /tmp/sglang-traces ~ /metrics."
    assert mask(ours) == ours
    text = 's3://b/x/a, s3://b/x/A, /models, ../r1, logs/a.log, acme/r1, otel:4317, {"host": "db"}'
    assert mask(text) == (
        'path-1, path-2, path-3, path-4, path-5, path-6, host-1:4317, {"host": "host-2"}'
    )


def test_masking_takes_any_case_and_address_but_no_prose():
    mask = Mask({"decode": "host", "gpu-7": "host"})
    plain = "decode at 12:30:05 in at::native::add, on http://127.0.0.1:30000 or --host 0.0.0.0"
    assert mask(plain) == plain
    assert mask("--host decode --dist-init-addr decode:5000, GPU-7, gpu-7, [2001:db8::7]:80") == (
        "--host host-1 --dist-init-addr host-1:5000, host-2, host-2, [host-3]:80"
    )


def test_the_pdfs_charts_carry_their_own_font(judged):
    pages = PdfReader(judged / "report.pdf").pages
    charts = [
        chart.get_object()
        for page in pages
        for chart in page["/Resources"].get("/XObject", {}).values()
    ]
    assert len(charts) > 10
    assert all("LiberationSans" in name for chart in charts for name in fonts(chart))
    assert all(fonts(chart) for chart in charts)


def fonts(drawing):
    held = drawing.get("/Resources", {})
    held = held.get_object() if held else {}
    own = [font.get_object()["/BaseFont"] for font in held.get("/Font", {}).values()]
    inner = [one.get_object() for one in held.get("/XObject", {}).values()]
    return own + [name for one in inner for name in fonts(one)]


def test_the_table_for_a_demand_has_the_gpus_that_todays_set_up_would_need():
    plan = {"gpu": "H200", "gpus": 8, "layout": "1 server", "monthly_cost": 1000, "launch": ["a"]}
    found = {
        "currency": "USD",
        "today": plan,
        "plans": [plan | {"gpus": 24, "launch": ["b"]}],
        "sizing": {"calibrated": True, "need": {"demand_from": "params"}},
        "judgement": {"gpus_after": 8, "order": ["cap"]},
        "cost": {"fleet": {"replicas": 4, "gpus": 32, "monthly_cost": 4000}},
    }
    assert re.search("32 H200.*4 replicas.*4,000 USD", str(proposal.beside_today(found)))
    found["today"] = plan | {"gpus": 24}
    assert "4 replicas" not in str(proposal.beside_today(found))
