"""The chest X-ray recipe, on made-up files."""

import gzip
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
import releases
import scripts
import tiny
from huggingface_hub import ModelCard

hub = releases.hub  # a fixture
HEADER = "subject_id,study_id,Edema,No Finding,Pleural Effusion"
MARKS = ("1.0,,0.0", ",1.0,", "1.0,,1.0", "-1.0,,1.0", "-1.0,,")


def save_dicom(picture, path):
    data = pydicom.Dataset()
    data.SOPClassUID, data.SOPInstanceUID = pydicom.uid.SecondaryCaptureImageStorage, "1.2.3"
    data.set_pixel_data(np.asarray(picture.convert("L"), np.uint16) * 16, "MONOCHROME2", 12)
    data.save_as(path, enforce_file_format=True)


def make_set(patients):
    """Each patient has two studies: one of a DICOM file and a JPEG, and one of a JPEG."""
    lines = [HEADER]
    for study in range(2 * patients):
        folder = Path(f"cxr/files/p10/p{1000 + study // 2}/s{5000 + study}")
        folder.mkdir(parents=True)
        tiny.picture(study).save(folder / "lateral.jpg")
        if study % 2 == 0:
            save_dicom(tiny.picture(1000 + study), folder / "frontal.dcm")
        folder.with_suffix(".txt").write_text(f"  FINAL REPORT\n FINDINGS:\n\n A thing\n {study}.\n IMPRESSION: Red.\n")
        lines.append(f"{1000 + study // 2},{5000 + study},{MARKS[study % 5]}")
    Path("cxr/findings.csv.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    return lines


@pytest.fixture(autouse=True)
def in_a_new_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def join(*words, findings="cxr/findings.csv.gz"):
    return scripts.run("recipes/chest_xray_table.py", "--images", "cxr/files", "--findings", findings, "--json", *words)


def table():
    rows = pd.read_parquet("runs/xray.parquet").to_dict("records")
    return [row | {"labels": None if row["labels"] is None else row["labels"].tolist()} for row in rows]


def test_the_manual_leads_from_the_files_to_a_pushed_card(cli, hub, models):
    make_set(patients=60)
    commands = re.search(r"```bash\n(.*?)```", (scripts.ROOT / "docs/chest-xrays.md").read_text("utf-8"), re.S)[1]
    commands = commands.replace("\\\n", " ").replace("google/siglip-base-patch16-224", str(models["siglip"]))
    for program, *words in filter(None, (shlex.split(line, comments=True) for line in commands.splitlines())):
        if program == "accelerate":
            words = [*words[1:], "--model", str(models["siglip"]), "--steps", "4"]
        status, _, err = (cli if program == "dpclip" else scripts.run)(*words)
        assert status == 0, err
    files = hub.repos["my-org/my-model"].files
    card, stated = ModelCard(files["README.md"].decode()), json.loads(files["privacy.json"])
    assert "ε = 8.0" in card.text and "These scores are noisy" in card.text and stated["unit_column"] == "patient"
    assert {"mean_recall@1", "acc1"} <= stated["scores"]["tuned"].keys()
    assert not any(secret in data for data in files.values() for secret in (b"p1000", b"IMPRESSION", b"cxr/files"))
    assert "auroc" in Path("runs/xray/private/report.html").read_text("utf-8").lower()
    assert json.loads(Path("runs/findings/model/classes.json").read_text())["classes"] == HEADER.split(",")[2:]


def test_each_image_has_its_own_studys_report_and_findings():
    lines = make_set(patients=3)
    Path("cxr/files/p10/p1001/s5003.txt").unlink()
    Path("findings.csv").write_text("\n".join(lines[:-1]))
    status, out, _ = join(findings="findings.csv")
    assert Path("runs/xray.parquet").stat().st_mode & 0o777 == 0o600
    counts = {"images": 9, "patients": 3, "images_without_a_report": 1, "images_without_a_row_of_findings": 1}
    assert (status, json.loads(out)) == (0, counts)
    assert [row["labels"] for row in table()] == [[0], [0], [1], [0, 2], [0, 2], [2], [], [], None]
    assert [row["patient"] for row in table()] == [f"p{1000 + row // 3}" for row in range(9)]
    assert [table()[row]["caption"] for row in (2, 5)] == ["FINAL REPORT FINDINGS: A thing 1. IMPRESSION: Red.", ""]


def test_no_patient_changes_anothers_rows():
    lines = make_set(patients=2)
    join()
    before = table()
    Path("cxr/files/p09/p999/s5000").mkdir(parents=True)  # another patient's study has that id too
    tiny.picture(0).save("cxr/files/p09/p999/s5000/a.png")
    Path("cxr/files/p09/p999/s5000.txt").write_bytes('Œdème "'.encode("cp1252"))
    Path("findings.csv").write_text("\n".join([HEADER, "999,5000,0,0,1", *lines[1:]]))
    status, _, err = join(findings="findings.csv")
    assert status == 2 and "s5000.txt" in err and "--encoding" in err
    assert join("--encoding", "cp1252", findings="findings.csv")[0] == 0
    assert table()[1:] == before and (table()[0]["caption"], table()[0]["labels"]) == ('Œdème "', [2])


@pytest.mark.parametrize("name", ["semicolons.csv", "utf-16.txt", "floats.csv", "findings.xlsx", "findings.parquet"])
def test_findings_as_spreadsheets_save_them(name):
    make_set(patients=3)
    join()
    clean, frame = table(), pd.read_csv("cxr/findings.csv.gz").rename(columns={"subject_id": "Patient ID"})
    frame.to_csv("semicolons.csv", sep=";", index=False, encoding="utf-8-sig", lineterminator="\r\n")
    frame.to_csv("utf-16.txt", sep="\t", index=False, encoding="utf-16")
    frame.astype(float).to_csv("floats.csv", index=False)
    frame.to_excel("findings.xlsx", index=False)
    frame.to_parquet("findings.parquet")
    assert join(findings=name)[0] == 0 and table() == clean


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([HEADER, "1000,5000,yes,,"], "'Edema' has 'yes' at line 2"),
        ([HEADER, "1000,5000,1,,", "p1000,s5000,,,"], "one row a study"),
        ([HEADER, "01000,5000,1,,"], "leading zeros"),
        (["study_id,Edema", "5000,1"], "subject_id"),
        (["subject_id,exam,Edema", "1000,5000,1"], "study_id"),
    ],
)
def test_faulty_findings_are_refused(lines, cause):
    make_set(patients=1)
    Path("findings.csv").write_text("\n".join(lines))
    status, _, err = join(findings="findings.csv")
    assert status == 2 and cause in err and not Path("runs").exists()


def test_reports_may_have_a_tree_of_their_own():
    make_set(patients=1)
    Path("reports/p10/p1000").mkdir(parents=True)
    for report in list(Path("cxr/files").rglob("*.txt")):
        report.rename("reports" / report.relative_to("cxr/files"))
    status, _, err = join()
    assert status == 2 and "--reports" in err
    assert join("--reports", "reports")[0] == 0 and all(row["caption"] for row in table())
