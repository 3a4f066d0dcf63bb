"""Limits, killed commands, and text that tries to be more than text."""

import csv
import io
import re
import shutil
import struct
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from hypothesis import given, settings
from hypothesis import strategies as st

from coldbelief import RBM, DBNClassifier, load
from coldbelief.data.archives import Archive
from coldbelief.data.images import read_image
from coldbelief.data.tables import reading
from coldbelief.errors import InputError
from coldbelief.files import remove_leftovers
from coldbelief.inference import inputs
from coldbelief.inference.trials import TrialRunner
from coldbelief.workflows.spreadsheet import write_csv

LABELS = ["</title><script>document.title='run'</script>", "=SUM(A1)", r'_$\frac$/../x"><b id=bold>{{7*7}}']
PREFIX = "=1+1 <img id=named src=x onerror=alert(1)>"
OFFLINE = "--headless --no-sandbox --disable-gpu --no-first-run --disable-background-networking --no-proxy-server"


@pytest.fixture(scope="module")
def hostile_run(cli, tissue, tmp_path_factory):
    """Untrained, so that it makes mistakes, whose files the report names."""
    folder, table = tmp_path_factory.mktemp("hostile"), pd.read_csv(tissue)
    names = [f"{PREFIX}{row}.png" for row in table.index]
    for path, name in zip(table["path"], names, strict=True):
        shutil.copy(tissue.parent / path, folder / name)
    labels = np.array(LABELS)[table.index // 12 % 3]
    table.assign(path=names, label=labels, magnification="<i id=lens>").to_csv(folder / "<u>.csv", index=False)
    cli("train", folder / "<u>.csv", "--out", folder / "run", "--layers", 4, "--epochs", 0, "--sampler", "none")
    return folder / "run"


def assert_only_text(html):
    page = BeautifulSoup(html, "html.parser")
    assert not page.select("script, u, #bold, #named, #lens")
    assert page.title.text == "Training on <u>.csv · coldbelief"
    assert all(text in page.body.text for text in [*LABELS, PREFIX, "<i id=lens>"])


def test_labels_and_names_stay_text_in_every_output(hostile_run):
    assert_only_text((hostile_run / "report.html").read_text())
    assert not any(re.search("<script|<b ", path.read_text()) for path in hostile_run.glob("figures/*"))
    table = pd.read_csv(hostile_run / "predictions.csv")
    assert set(table["label"]) == {LABELS[0], "'=SUM(A1)", LABELS[2]}
    assert table["path"].str.startswith(f"'{PREFIX}").all()


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_labels_and_names_stay_text_in_a_browser(hostile_run, tmp_path):
    words = ["chromium", *OFFLINE.split(), "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}"]
    shown = subprocess.run([*words, "--dump-dom", (hostile_run / "report.html").as_uri()], capture_output=True)
    assert_only_text(shown.stdout.decode())


@given(st.text('=+-@;,"\t\n a1', max_size=6), st.sampled_from([",", ";", "\t"]))
def test_no_cell_starts_a_formula_whatever_separator_a_spreadsheet_expects(tmp_path_factory, text, separator):
    path = tmp_path_factory.mktemp("sheet") / "out.csv"
    write_csv(path, pd.DataFrame({"path": ["a;=1", "b\n@c", "d"], f"p_{text}": ["x", "y", text + "=A1"]}))
    cells = [cell for row in csv.reader(io.StringIO(path.read_text()), delimiter=separator) for cell in row]
    assert not [cell for cell in cells if re.match(r" *[=+@-]", cell)]


def test_a_picture_is_refused_by_its_header(tmp_path):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = chunk(b"IHDR", struct.pack(">2I5B", 9000, 9000, 8, 0, 0, 0, 0))
    (tmp_path / "vast.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))
    with pytest.raises(InputError, match=r"vast\.png.*limit.*80,000,000"):
        read_image(tmp_path / "vast.png")


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((10**7 + 1, 2, 2), "limit"),
        ((2, 20_000, 20_000), "limit"),
        ((9, 9, 9), "damaged"),
        ((10**30, 2, 2), "limit"),
        ((-1, 2, 2), "has shape"),
    ],
)
def test_an_archive_is_refused_by_its_header(shape, message, tmp_path):
    with zipfile.ZipFile(tmp_path / "set.npz", "w") as archive, archive.open("images.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
    with pytest.raises(InputError, match=rf"set\.npz.*{message}"):
        Archive(tmp_path / "set.npz")


def test_an_archives_other_members_do_no_harm(tmp_path):
    np.savez(path := tmp_path / "set.npz", images=np.ones((1, 2, 2)), label=["é".encode()], odd=np.zeros(1, "i1,f4"))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("README.txt", "notes")
    assert Archive(path).table().to_dict("list") == {"label": ["é"]}


@given(st.integers(0, 400), st.integers(1, 255))
@settings(max_examples=300)
def test_an_archive_with_any_byte_changed_is_read_or_named(tmp_path_factory, place, change):
    content, path = io.BytesIO(), tmp_path_factory.getbasetemp() / "changed.npz"
    np.savez(content, images=np.ones((1, 2, 2), np.uint8))
    content.getbuffer()[place % content.tell()] ^= change
    path.write_bytes(content.getvalue())
    try:
        assert Archive(path).read(0).tolist() == [[1, 1], [1, 1]]
    except InputError as error:
        assert "changed.npz" in str(error)


def test_a_changed_description_is_damage_unless_it_says_that_it_is_newer(tmp_path):
    RBM.from_weights([[1.0]], [0.0], [0.0]).save(path := tmp_path / "model")
    content = path.read_bytes()
    for old, new, message in [
        (b'momentum\\": 0.5', b'momentum\\": 0.7', "damaged"),
        (b'format\\": 2', b'format\\": 3', "newer"),
    ]:
        path.write_bytes(content.replace(old, new))
        with pytest.raises(InputError, match=message):
            load(path)


def test_tables_and_models_past_their_limits_are_refused_unread(tmp_path, monkeypatch):
    for name, size, read in [("t.csv", 10**9, lambda path: reading.read_table(path, [])), ("model", 8 * 10**9, load)]:
        with (tmp_path / name).open("wb") as sparse:
            sparse.truncate(size + 1)
        with pytest.raises(InputError, match=f"{name} is larger than the limit"):
            read(tmp_path / name)
        (tmp_path / name).unlink()

    (tmp_path / "t.csv").write_text("label\n" + "a\n" * 10**7)
    with pytest.raises(InputError, match=r"t\.csv has more lines than the limit"):
        reading.read_table(tmp_path / "t.csv", [])

    monkeypatch.setattr(reading, "MAX_BYTES", 10_000)
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", " " * 10_001)
    with pytest.raises(InputError, match=r"t\.xlsx unpacks to more than the limit"):
        reading.read_table(tmp_path / "t.xlsx", [])


@pytest.mark.parametrize("layers", ["1025", ",".join(["4"] * 33)])
def test_layers_past_their_limit_are_refused_before_an_image_is_read(layers, cli, tissue, tmp_path, monkeypatch):
    monkeypatch.delattr(inputs, "Pictures")
    assert "--layers needs 1 to 32" in cli("train", tissue, "--out", tmp_path / "run", "--layers", layers, status=2)


def test_only_a_files_own_leftovers_are_removed(tmp_path):
    for name in (".a[1].csv.0123abcd.partial", ".a1.csv.0123abcd.partial", "a[1].csv"):
        (tmp_path / name).touch()
    remove_leftovers(tmp_path / "a[1].csv")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".a1.csv.0123abcd.partial", "a[1].csv"]


def test_a_job_that_met_a_problem_is_done_again(tmp_path):
    assert TrialRunner(lambda job: {"problems": ["unreadable"] * job}, "", tmp_path).run("", [0, 1])[1]["problems"]
    assert TrialRunner(lambda job: {"again": job}, "", tmp_path).run("", [0, 1]) == [{"problems": []}, {"again": 1}]


def test_workers_end_with_their_command():
    script = """
import time
from coldbelief.parallel import spread, workers
with workers(2):
    list(spread("", lambda seconds: print("working", flush=True) or time.sleep(seconds), [100] * 4))
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as command:
        assert command.stdout.readline().startswith(b"working")
        command.kill()
        command.communicate(timeout=60)  # returns when no process holds the pipe any more


def test_a_damaged_checkpoint_is_made_again(rng, tmp_path):
    X, y = rng.normal(size=(60, 5)), np.arange(60) % 2
    model = DBNClassifier((4,), pretrain_updates=3, max_epochs=1, random_state=0)
    expected = model.fit(X, y, checkpoint=tmp_path).predict_proba(X)
    paths = list(tmp_path.rglob("*.safetensors"))
    assert len(paths) > 1
    for path in paths:
        path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    np.testing.assert_array_equal(model.fit(X, y, checkpoint=tmp_path).predict_proba(X), expected)
