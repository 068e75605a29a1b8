"""`dpclip embed --keep` and `--append`."""

import datetime
import decimal
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tiny
from datasets import ClassLabel, Dataset
from pyarrow import parquet
from releases import refusal

from dpclip import UserError
from dpclip.data import keys
from dpclip.serving import EmbedConfig, Index, Model, build_index, index_file
from dpclip.serving.update import Update

OLD = Path(__file__).parents[1] / "format_2"


@pytest.fixture
def embed(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(data, output="index", **settings):
        config = EmbedConfig(**{"model": models["clip"], "output": output} | settings)
        return build_index(config, data)

    return run


def read(path="index"):
    return parquet.read_table(path).to_pydict()


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def assert_same(path, other):
    found, expected = read(path), read(other)
    assert np.allclose(found.pop("embedding"), expected.pop("embedding"), atol=1e-5)
    assert found | {"origin": 0} == expected | {"origin": 0}


def shop(seeds, folder=None):
    """Rows with embedded images that have no name, or with files in `folder`."""
    rows = [
        {"sku": f"S{n}", "price": n + 0.5, "caption": f"red {n}", "image": tiny.png(tiny.picture(n))} for n in seeds
    ]
    if folder:
        Path(folder).mkdir(exist_ok=True)
        for place, row in enumerate(rows):
            Path(folder, f"{place}.png").write_bytes(row["image"])
            row["image"] = f"{place}.png"
    return rows


def saved(rows, folder):
    Path(folder).mkdir(exist_ok=True)
    parquet.write_table(pa.Table.from_pylist(rows), path := f"{folder}/shop.parquet")
    return path


def test_kept_columns_keep_their_types_and_reach_the_results(embed, cli):
    extra = {"id": "007", "score": float("nan"), "tags": ["a"], "day": datetime.date(2020, 1, 2), "blob": b"\xff"}
    extra |= {"cost": decimal.Decimal("1.10"), "note": "\x1b[2J", "unused": 1}
    names = [name for name in extra if name != "unused"]
    embed(saved([row | extra for row in shop(range(3))], "data"), keep=["PRICE,caption", *names])
    assert list(read()) == ["row", "image", "caption", "price", "id", "kept_score", *names[2:], "origin", "embedding"]
    assert read()["cost"] == [extra["cost"]] * 3 and read()["blob"] == [b"\xff"] * 3
    best = json.loads(cli("search", "index", "--text", "red", "--json")[1])["results"][0]
    expected = {"id": "007", "kept_score": None, "tags": ["a"], "day": "2020-01-02", "cost": "1.10", "note": "\x1b[2J"}
    assert best.items() >= expected.items() and best["price"] == best["row"] + 0.5 and "origin" not in best
    out = cli("search", "index", "--text", "red")[1]
    assert "2020-01-02" in out and "\x1b" not in out


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_text_stays_text_unless_numbers_are_asked_for(embed, suffix):
    def save(**cells):
        frame = pd.DataFrame(shop([0, 1], ".")).assign(**cells)
        frame.to_csv("t.csv") if suffix == "csv" else frame.to_json("t.jsonl", orient="records", lines=True)
        return f"t.{suffix}"

    cells = {"id": ["007", "7"], "code": ["250.10", "250.1"]}
    embed(save(price=[" 19.90", ""], **cells), keep=list(cells), keep_numbers="price")
    assert read().items() >= (cells | {"price": [19.9, None]}).items()
    with pytest.raises(UserError, match=r"'price'.*'19,90'"):
        embed(save(price=["19,90", "1"], **cells), append=True)
    embed(save(price=["5", "6"], id=["8", "9"], code=["1", "2"]), append=True, keep_numbers="code")
    assert read().items() >= {"price": [19.9, None, 5, 6], "code": [250.1, 250.1, 1, 2]}.items()


def test_a_row_with_no_image_is_left_out(embed, cli, caplog):
    Path("t.csv").write_text("sku,image\nA,\nB,0.png\nC, \nD,\nE,1.png\n")
    shop([0, 1], ".")
    embed("t.csv", keep="sku")
    assert read().items() >= {"sku": ["B", "E"], "row": [1, 4]}.items() and "3 rows name no image" in caplog.text
    assert embed([{"image": None}, {"image": "1.png"}], "other").rows == 1
    assert "nothing in column 'image'" in refusal(cli("inspect", "--data", "t.csv"))


def test_an_index_among_its_images_is_not_taken_for_data(embed):
    for count in (2, 3):
        shop(range(count), "a")
        assert embed("a", "a/index.parquet", append=True).rows == count


def test_class_names_paths_and_joined_columns_are_kept(embed):
    rows = [row | {"kind": n, "size": {"cm": 10 + n}} for n, row in enumerate(shop([0, 1]))]
    Path("stock.csv").write_text("sku,stock\nS1,5\nS0,7\n")
    data = Dataset.from_list(rows).cast_column("kind", ClassLabel(names=["hat", "shoe"]))
    embed(data, keep=["kind", "stock"], keep_numbers="size.cm", join="stock.csv", on="sku")
    assert read().items() >= {"kind": ["hat", "shoe"], "size.cm": [10, 11], "stock": ["7", "5"]}.items()


def test_products_that_share_a_photo_each_get_a_row(embed):
    rows = [*shop([0, 1]), *shop([0]), shop([0])[0] | {"sku": "other"}]
    result = embed(saved(rows, "data"), keep="sku")
    assert read()["sku"] == ["S0", "S1", "other"] and result.embedded == 2


@pytest.mark.parametrize("side", ["image", "text"])
@pytest.mark.parametrize("keep", [("sku", "price"), ("price",), ()])
@pytest.mark.parametrize(("first", "second"), [(None, None), ("a", "a"), ("a", "b")])
def test_appending_a_revised_source_equals_embedding_it_anew(embed, first, second, keep, side):
    embed(saved(shop(range(8), first), first or "a"), keep=keep, side=side)
    rows = shop([0, 1, 20, 3, 4, 5, 6, 7, 8, 9], second)
    rows[2] |= {"sku": "S2", "price": 2.5, "caption": "red 2"}  # a new photo
    rows[4] |= {"price": 99.0, "caption": "blue"}
    result = embed(data := saved(rows, second or "b"), model=None, append=True)
    embed(data, "anew", keep=keep, side=side)
    assert_same("index", "anew")
    assert (result.embedded, result.replaced, result.not_in_data) == (3, 1, 0) and embed(
        data, append=True
    ).embedded == 0


@pytest.mark.parametrize("keep", ["sku", "price"])
@pytest.mark.parametrize("has_files", [False, True])
def test_other_data_is_added_though_its_names_and_row_numbers_recur(embed, has_files, keep):
    months = {"a": range(6), "b": range(6, 9)}
    for name, seeds in months.items():
        months[name] = saved([row | {"caption": "red"} for row in shop(seeds, has_files and name)], name)
        result = embed(months[name], keep=keep, append=True)
    assert (result.rows, result.embedded, result.not_in_data) == (9, 3, 6) and "--prune" in str(result)
    assert embed(months["a"], append=True).rows == 9 and read()["id"] == list(range(9))
    assert embed(months["b"], append=True, prune=True).rows == 3
    embed(months["b"], "anew", keep=keep)
    assert_same("index", "anew")


@pytest.mark.parametrize("has_files", [False, True])
def test_a_revised_source_replaces_no_row_of_another(embed, has_files):
    def append(seeds, name):
        rows = [{"image": row["image"]} for row in shop(seeds, has_files and name)]
        return embed(saved(rows, name), append=True)

    append(range(3), "a")
    append(range(10, 14), "b")
    result = append(range(4), "a")
    assert (result.rows, result.replaced, result.not_in_data) == (8, 0, 4)


def test_a_named_id_replaces_its_rows_whatever_else_changed(embed):
    embed(saved([row | {"code": n // 2} for n, row in enumerate(shop(range(4)))], "a"), id_column="code", keep="price")
    news = pd.DataFrame(shop([9], "."))
    news.assign(code="01").to_csv("b.csv")
    with pytest.raises(UserError, match="'01' would change"):
        embed("b.csv", append=True)
    news.assign(code="1").to_csv("b.csv")
    assert "2 earlier ones were replaced" in str(embed("b.csv", append=True, keep="sku"))
    assert read().items() >= {"code": [0, 0, 1], "price": [0.5, 1.5, 9.5], "sku": [None, None, "S9"]}.items()


def test_an_id_that_was_only_guessed_replaces_only_a_lone_row(embed):
    def rows(seeds, skus):
        return [row | {"sku": sku} for row, sku in zip(shop(seeds), skus, strict=True)]

    embed(rows(range(4), ["A", "A", "B", "N/A"]), keep="sku")
    assert embed(rows([5, 6, 7, 0], ["A", "B", "N/A", "C"]), append=True).replaced == 1
    assert read()["caption"] == [f"red {n}" for n in (0, 1, 3, 5, 6, 7, 0)]


def test_a_damaged_vector_is_computed_again_and_pruning_drops_only_lost_columns(embed):
    embed(shop(range(3)), keep=["sku", "price", "caption"])
    vectors, data = read()["embedding"], Path("index").read_bytes()
    Path("index").write_bytes(data.replace(row := np.float32(vectors[1]).tobytes(), bytes(len(row))))
    rows = pd.DataFrame(shop(range(3))).rename(columns={"price": "cost"})
    assert embed(rows, append=True, prune=True, keep="cost").embedded == 1
    assert np.allclose(read()["embedding"], vectors, atol=1e-6) and list(read())[4:6] == ["sku", "cost"]


def test_unchanged_files_are_not_read_again_and_a_disguised_change_is_seen(embed, monkeypatch):
    monkeypatch.setattr(keys, "SETTLED_NS", 0)
    embed(data := saved(shop(range(4), "a"), "a"))
    before, hashed, digest = Path("a/1.png").stat(), [], keys.hashlib.file_digest
    Path("a/1.png").write_bytes(tiny.png(tiny.picture(9)))
    os.utime("a/1.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    monkeypatch.setattr(keys.hashlib, "file_digest", lambda file, kind: hashed.append(file.name) or digest(file, kind))
    assert embed(data, append=True).embedded == 1 and [Path(name).name for name in hashed] == ["1.png"]


def test_an_image_that_is_unreadable_for_now_keeps_its_row(embed):
    embed(data := saved(shop(range(4), "a"), "a"), keep="sku")
    Path("a/1.png").write_bytes(b"cut")
    Path("a/2.png").unlink()
    result = embed(data, append=True)
    assert (result.rows, result.left_out, result.not_in_data) == (4, 2, 2)


def test_a_version_1_index_is_searched_and_appended_to(embed):
    shutil.copy(OLD / "index.parquet", "index")
    model, old = str(OLD / "finished/model"), read()
    with pytest.raises(UserError, match="no longer at"):
        Index("index")
    best = Index("index", model).search(image=OLD / "images" / Path(old["image"][3]).name)[0]
    assert best == {name: old[name][3] for name in ("id", "row", "image", "caption")} | {"score": pytest.approx(1)}
    embed(shop([100]), model=model, append=True, keep="sku")
    assert all(read()[name][:-1] == cells for name, cells in old.items())
    assert embed(str(OLD / "scans.csv"), "again", model=model).rows == len(old["id"])
    shutil.copy(OLD / "index.parquet", "index")
    embed(str(OLD / "scans.csv"), model=model, append=True)
    assert_same("index", "again")
    shutil.copy(OLD / "index.parquet", "index")
    Path("other").mkdir()
    shop(range(100, 116), "other/images")
    assert embed(str(shutil.copy(OLD / "scans.csv", "other")), model=model, append=True).rows == 32


def test_mistakes_leave_the_index_as_it_was(embed, cli, models):
    embed(data := saved(shop(range(3)), "a"), keep=["sku", "price"])
    before = Path("index").read_bytes()
    lacking = saved([{"image": row["image"], "sku": "x"} for row in shop([5])], "b")
    retyped = saved([row | {"price": [1]} for row in shop([5])], "c")
    parquet.write_table(pa.table({"tags": pa.array([[("a", "b")]], pa.map_(pa.string(), pa.string()))}), "c/map.pq")
    for flags, message in (
        (["--data", data], "--append"),
        (["--data", data, "--prune"], "--prune is for --append"),
        (["--data", data, "--append", "--model", models["siglip"]], "another image tower"),
        (["--data", data, "--append", "--image-size", 64], "another image tower"),
        (["--data", data, "--append", "--side", "text"], "made with --side image"),
        (["--data", data, "--append", "--keep", "colour"], "no column 'colour'"),
        (["--data", data, "--append", "--keep", "image"], "images themselves"),
        (["--data", data, "--append", "--prune", "--eval-limit", 1], "past --eval-limit"),
        (["--data", "c/map.pq", "--append"], "column 'tags'"),
        (["--data", lacking, "--append"], "keeps the column 'price'"),
        (["--data", retyped, "--append"], "another type"),
        (["--data", data, "--append", "--output", data], "dpclip embed"),
    ):
        assert message in refusal(cli("embed", "--output", "index", *flags))
    assert Path("index").read_bytes() == before and names_in(".") == ["a", "b", "c", "index"]


def test_a_job_does_not_overwrite_what_another_wrote_meanwhile(embed, monkeypatch):
    embed(shop([0]))
    finish = Update.finish

    def late(update):
        monkeypatch.setattr(Update, "finish", finish)
        embed(shop([1]), append=True)
        return finish(update)

    monkeypatch.setattr(Update, "finish", late)
    with pytest.raises(UserError, match="meanwhile"):
        embed(shop([2]), append=True)
    assert read()["caption"] == ["red 0", "red 1"]


@pytest.mark.parametrize("can_link", [True, False])
def test_an_index_keeps_its_mode_and_its_link_and_a_service_sees_the_new_rows(embed, monkeypatch, models, can_link):
    if not can_link:
        monkeypatch.setattr(os, "link", lambda *_, **__: Path("nowhere").stat())
    embed(shop([0]), "real")
    assert stat.S_IMODE(Path("real").stat().st_mode) == 0o600
    Path("real").chmod(0o640)
    Path("index").symlink_to("real")
    service = Index("index", Model(models["clip"]))
    embed(shop([1]), append=True)
    assert len(service.search("red")) == 2 and Path("index").is_symlink()
    assert stat.S_IMODE(Path("real").stat().st_mode) == 0o640 and names_in(".") == ["index", "real"]


KILLED = """
import os, signal, sys
from dpclip.cli import main
from dpclip.serving import index_file
write = index_file.write
index_file.write = lambda file, *rest: (write(file, *rest), file.flush(), os.kill(os.getpid(), signal.SIGKILL))
main(sys.argv[1:])
"""


def test_a_kill_leaves_the_old_index_and_no_draft(embed, monkeypatch):
    monkeypatch.setattr(index_file, "ROWS_AT_ONCE", 2)
    embed(shop(range(5)), "out/index")
    before, command = (
        Path("out/index").read_bytes(),
        ["embed", "--data", saved(shop([9]), "a"), "--output", "out/index"],
    )
    assert subprocess.run([sys.executable, "-c", KILLED, *command, "--append"]).returncode == -signal.SIGKILL
    assert names_in("out") == ["index"] and Path("out/index").read_bytes() == before


@pytest.mark.parametrize("seed", range(12))
def test_after_any_edits_the_whole_data_is_in_the_index_once_and_pruning_leaves_no_more(embed, seed):
    random, side = np.random.default_rng(seed), ["image", "text"][seed % 2]
    settings = {"side": side, "keep": [["sku", "price"], ["price"]][seed // 2 % 2]}
    rows = [row | {"sku": f"S{random.integers(8)}"} for row in shop(range(10))]
    embed(saved(rows, "a"), **settings)
    rows = [row | {"price": 1.0} if random.random() < 0.3 else row for row in rows if random.random() < 0.8]
    rows += [row | {"sku": f"S{random.integers(12)}"} for row in shop(range(20, 23))]
    embed(data := saved([rows[at] for at in random.permutation(len(rows))], "b"), append=True)
    assert all(read()["caption"].count(row["caption"]) == 1 for row in rows)
    assert embed(data, append=True, prune=True).embedded == 0
    embed(data, "anew", **settings)
    assert_same("index", "anew")
