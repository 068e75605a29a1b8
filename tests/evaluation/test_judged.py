"""Judged queries against pytrec_eval: the ranking, the readers, the documents' ids and the command."""

import gzip
import json
from statistics import fmean

import launching
import numpy as np
import pandas as pd
import pytest
import pytrec_eval
import tiny
import torch
from test_metrics import plain_embeddings
from torch.nn.functional import normalize

from dpclip.config import EvalConfig
from dpclip.data.keys import is_held_out
from dpclip.data.queries import read_queries
from dpclip.evaluation import evaluate_model, ranking
from dpclip.evaluation.assessment import assess
from dpclip.evaluation.held_out import HeldOut
from dpclip.evaluation.judged import JudgedSet
from dpclip.evaluation.judgements import Judgements
from dpclip.evaluation.tasks import Embeddings
from dpclip.utils.errors import UserError

MEASURES = {"ndcg@10": "ndcg_cut_10", "mrr": "recip_rank", "map": "map"}


def trec_scores(grades, queries, images, ids):
    """Each query's scores. `queries` has embeddings by id, and `ids` the document of each of `images`."""
    run = {}
    for query in grades:
        cosines = (normalize(images.double()) * normalize(queries[query].double(), dim=0)).sum(1).tolist()
        run[query] = {own: max(x for x, other in zip(cosines, ids, strict=True) if other == own) for own in ids}
    found = pytrec_eval.RelevanceEvaluator(grades, set(MEASURES.values())).evaluate(run)
    return {name: [found[query][measure] for query in grades] for name, measure in MEASURES.items()}


def trec_means(*arguments):
    return pytest.approx({name: fmean(own) for name, own in trec_scores(*arguments).items()}, abs=1e-6, rel=0)


def judged_set(folder, rows, grades, **settings):
    """`rows` need only have their ids. Each file is a new one."""
    rows = [{"image": f"photo{number}.png"} | row for number, row in enumerate(rows)]
    for number, row in enumerate(rows):
        (folder / row["image"]).parent.mkdir(exist_ok=True)
        (folder / row["image"]).write_bytes(tiny.png(tiny.picture(number)))
    (folder / "corpus.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = EvalConfig(data=folder / "corpus.jsonl", queries="q", qrels="r", **settings)
    held_out = HeldOut.of(config)
    return JudgedSet(held_out.records, held_out, Judgements({query: query for query in grades}, grades), config)


def random_case(folder, seed):
    random = np.random.default_rng(seed)
    ids = [str(own) for own in random.integers(40, size=random.integers(30, 70))]  # so that "9" > "10"
    pool = [*dict.fromkeys(ids), "gone", "lost"]
    grades = {"nothing relevant": {ids[0]: 0, ids[1]: -1}, "only missing": {"gone": 2}}
    for query in range(12):
        judged = random.choice(pool, random.integers(1, len(pool)), replace=False).tolist()
        grades[f"q{query}"] = {own: int(random.integers(-2 if place else 0, 4)) for place, own in enumerate(judged)}
    torch.manual_seed(seed)
    return judged_set(folder, [{"id": own} for own in ids], grades), ids, grades


@pytest.mark.parametrize("seed", range(12))
def test_random_cases_match_pytrec_eval(tmp_path, monkeypatch, seed):
    """With ties, several images to an id, unreadable and missing documents, and grades of 0 and below."""
    monkeypatch.setattr(ranking, "_TILE_ON_A_CPU", [3, 7, 512][seed % 3])
    data, ids, grades = random_case(tmp_path, seed)
    readable = torch.rand(len(ids)) < 0.9
    images = torch.randn(6 if seed % 2 else 1000, 8)
    images, texts = images[torch.randint(len(images), (int(readable.sum()),))], torch.randn(len(grades), 8)
    kept = np.array(ids)[readable].tolist()
    expected = trec_means(grades, dict(zip(grades, texts, strict=True)), images, kept)
    assert data.score(Embeddings(images, readable, texts)) == expected


def test_the_difference_is_paired_by_query(tmp_path):
    data, ids, grades = random_case(tmp_path, 0)
    images, texts = torch.randn(len(ids), 8), torch.randn(len(grades), 8)
    models = [Embeddings(own, torch.ones(len(ids), dtype=bool), texts) for own in (images, images + 0.3)]
    found, count = assess(data, *models), len(grades)
    tuned, base = (trec_scores(grades, dict(zip(grades, texts, strict=True)), own.images, ids) for own in models)
    assert found["main"]["metric"] == "ndcg@10" and found["queries"] == dict.fromkeys(MEASURES, count)
    for name in MEASURES:
        changes = np.subtract(tuned[name], base[name])
        reach = 2.160369 * np.sqrt(changes.var(ddof=1) / count + 1 / count**2)  # Student's t, for 14 queries
        ends = {"value": changes.mean(), "low": changes.mean() - reach, "high": changes.mean() + reach}
        assert found["difference"][name] == pytest.approx(ends, abs=1e-6)
        assert 0 < found["intervals"][name][0] < fmean(tuned[name]) < found["intervals"][name][1] < 1


def test_a_broken_model_scores_nothing(tmp_path):
    data = judged_set(tmp_path, [{"id": 1}, {"id": 2}], {"q": {"2": 1}})
    broken = Embeddings(torch.ones(2, 4), torch.ones(2, dtype=bool), torch.full((1, 4), torch.nan))
    assert data.score(broken) == dict.fromkeys(MEASURES, 0)


BEIR_QUERIES = '{"_id": "1", "text": "red \\"dress\\"", "metadata": {}}\n{"_id": 2, "text": "café"}\n'
BEIR_QUERIES += '{"_id": "3", "text": "of another split"}\n'
BEIR_QRELS = "query-id\tcorpus-id\tscore\n1\t017\t2\n1\tb\t0\n2\tb\t-1\n2\t17\t1\n"
TOPICS = '<top>\n<num> Number: 001\n<title> red\n "dress"\n\n<desc> Description:\nMore.\n</top>\n'
TOPICS += "<top><num>2</num><title>Topic: café</title></top>"
READ = Judgements({"1": 'red "dress"', "2": "café"}, {"1": {"017": 2, "b": 0}, "2": {"b": -1, "17": 1}})


def read(folder, queries=("queries.jsonl", BEIR_QUERIES), qrels=("test.tsv", BEIR_QRELS)):
    for name, content in (queries, qrels):
        if isinstance(content, pd.DataFrame):
            (content.to_excel if name.endswith(".xlsx") else content.to_parquet)(folder / name, index=False)
        elif content is not None:
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Judgements.read(str(folder / queries[0]), str(folder / qrels[0]))


@pytest.mark.parametrize(
    "file",
    [
        ("queries.jsonl", BEIR_QUERIES),
        ("queries.tsv", '1\tred "dress"\r\n\r\n2\tcafé\t\r\n1\tred "dress"'.encode("utf-16")),
        ("pandas.tsv", '1\t"red ""dress"""\n"2"\t"café"\n'),
        ("topics.301-450", TOPICS),
        ("queries.csv", 'Our queries;\nQuery;Query ID\n"red ""dress""";1.0\ncafé;2\n'),
        ("queries.parquet", pd.DataFrame({"_id": [1, 2], "title": "", "text": ['red "dress"', "café"]})),
        ("queries.xlsx", pd.DataFrame({"qid": [1, 2], "query": ['red "dress"', "café"]})),
    ],
    ids=lambda file: file[0],
)
def test_queries_are_read_in_each_form(tmp_path, file):
    assert read(tmp_path, queries=file) == READ


@pytest.mark.parametrize(
    "file",
    [
        ("qrels", "1 0 017 2\n1  Q0 b 0\n\n2\t0\tb\t-1\n2 4.5 17 1\n1 0 017 2\n9 0 b 1\n"),
        ("qrels.txt.gz", gzip.compress(b"1 0 017 2\n1 0 b 0\n2 0 b -1\n2 0 17 1")),
        ("headless.tsv", BEIR_QRELS.partition("\n")[2]),
        ("qrels.csv", "\ufeffid,product_id,query_id,relevance\n0,017,1,2.00\n1,b,1,0\n2,b,2,-1\n3,17.0,2,1.0\n"),
    ],
    ids=lambda file: file[0],
)
def test_qrels_are_read_in_each_form(tmp_path, file):
    assert read(tmp_path, qrels=file) == READ


def test_a_search_may_have_one_query_a_line(tmp_path):
    (tmp_path / "q.txt").write_text('кепка, red\n\nid\n"a" bag', encoding="cp1251")
    assert read_queries(tmp_path / "q.txt", "cp1251") == {"1": "кепка, red", "3": "id", "4": '"a" bag'}
    for name, text in {"q.tsv": "1;red", "q.txt": BEIR_QUERIES}.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
        with pytest.raises(UserError, match="a tab and its text"):
            read_queries(tmp_path / name)


def test_a_phrase_keeps_its_quotes(tmp_path):
    assert read(tmp_path, ("q.tsv", '1\t"red" dress\n2\t"a bag"')).texts == {"1": '"red" dress', "2": '"a bag"'}


@pytest.mark.parametrize(
    ("role", "name", "content", "message"),
    [
        ("queries", "gone.tsv", None, "There is no file"),
        ("queries", "q.tsv", "\n", "has no rows"),
        ("queries", "q.tsv", "1\ta\n2 b\n", "line 2 of .* a tab"),
        ("queries", "q.tsv", "1\ta\n2\tb\n1\tc\n", "'1' has a second text at line 3"),
        ("queries", "q.tsv", "001\ta\n2\tb\n", "the id '1', and --queries has '001'"),
        ("queries", "q.tsv", "a\ta\n", "No query of --qrels is in --queries"),
        ("queries", "q.tsv", "_id\ttext\n1\ta\n2\n", "'2' has no text"),
        ("queries", "q.tsv", '_id\ttext\n1\t"a\n2\tb"\n', "look like separate rows"),
        ("queries", "q.tsv", BEIR_QRELS, "needs one of 'text'"),
        ("queries", "q.txt", "1 a\n2 b\n", "line 1 of .* a tab"),
        ("queries", "q.csv", "1,a\n2,b\n", "needs one of 'query_id'"),
        ("queries", "q.jsonl", '{"_id": 1, "text": ["a"]}', "line 1 .* is a list"),
        ("queries", "q.jsonl", '[{"_id": 1, "text": "a"}]', "line 1 .* one whole JSON object"),
        ("queries", "q.jsonl", '{"_id": 1, "text": "a"}\n{"text": "b"}', "id is missing at line 2"),
        ("queries", "q.tsv", "1\tcafé\n".encode("cp1252"), "Line 1 .* UTF-8"),
        ("qrels", "r.tsv", "query-id\tcorpus-id\tscore\n", "has no rows"),
        ("qrels", "r.tsv", BEIR_QRELS + "1\tb\t1\n", "at line 6 .* is 1, but an earlier one .* is 0"),
        ("qrels", "r.tsv", BEIR_QRELS + "1\tc\t0.5\n", "at line 6 .* is '0.5'. Give whole numbers"),
        ("qrels", "r.tsv", BEIR_QRELS + "1\tc\n", "at line 6 .* is ''"),
        ("qrels", "r.txt", "1 0 a 1\n1 0 17\n", "line 2 of .* as a judgement"),
        ("qrels", "run.txt", "1 Q0 a 1 0.9 mine\n", "line 1 of .* as a judgement"),
    ],
)
def test_bad_files_are_refused_by_their_cause(tmp_path, role, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, **{role: (name, content)})


PHOTOS = [{"image": "a/7.png"}, {"image": "a/8.png"}, {"image": "b/9.png"}]


def with_columns(rows=PHOTOS, **columns):
    return [row | {name: cells[place] for name, cells in columns.items()} for place, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("rows", "judged", "flag", "named_by"),
    [
        (with_columns(_id=["x", "y", "z"]), "y", None, "column '_id'"),
        (with_columns(id=[1.0, 2.0, 3.0], sku=["x", "y", "z"]), "2", None, "column 'id'"),
        (with_columns(id=[1, 2, 3], SKU=["x", "y", "z"]), "y", None, "column 'SKU'"),
        (with_columns(id=["17", "017", "x"]), "017", None, "column 'id'"),
        (with_columns(id=[7, 8, 9]), "8", None, "column 'id'"),
        (with_columns(id=[8, 7, 9]), "8", "image", "the image's stem"),
        (with_columns(Handle=["x", "y", "z"]), "y", "handle", "column 'Handle'"),
        (with_columns(meta=[{"code": own} for own in "xyz"]), "y", "meta.code", "column 'meta.code'"),
        (PHOTOS, "a/8.png", None, "the image's path"),
        (PHOTOS, "8.png", None, "the image's file name"),
        ([{"image": "a/8.png"}, {"image": "8.png"}, {"image": "9.png"}], "8.png", None, "the image's path"),
    ],
)
def test_an_id_finds_its_image(tmp_path, rows, judged, flag, named_by):
    data = judged_set(tmp_path, rows, {"q": {judged: 1}}, id_column=flag)
    second_is_best = Embeddings(torch.eye(3), torch.ones(3, dtype=bool), torch.eye(3)[1:2])
    assert data.corpus["ids"] == named_by and data.score(second_is_best) == dict.fromkeys(MEASURES, 1)


@pytest.mark.parametrize(
    ("rows", "judged", "message"),
    [
        (with_columns(id=[8, 7, 9]), "8", "both column 'id' and the image's stem.* --id-column 'image'"),
        (with_columns(id=[1, 2, 3], product_id=[2, 2, 3]), "1 2 3", "both column 'id' and column 'product_id'"),
        (with_columns(id=[17, 18, 19]), "017", "the id '017', and column 'id' has '17'"),
        (with_columns(id=["017", "118", "119"]), "17 118 119", "the id '17', and column 'id' has '017'"),
        (with_columns(id=["17", "17.0", "x"]), "17", "line 1 .* line 2 .* spelt in two ways"),
        (with_columns(id=["x", None, "z"]), "x", "no id in column 'id' at line 2"),
        (with_columns(id=[1, 2, 3], code=["x", "y", "z"]), "x y", "Try --id-column 'code'"),
        (with_columns(id=[1, 2, 3]), "1 x y", "2 of 3 relevant documents, such as 'x', 'y', are not in the data"),
        ([*PHOTOS, {"image": "b/8.png"}], "8", "'8' in the image's stem names different files"),
        (with_columns(split=["train", "test", "test"]), "7 8 9", "not in the split 'test'.* name that split"),
    ],
)
def test_ids_that_do_not_match_or_are_ambiguous_are_refused(tmp_path, rows, judged, message):
    with pytest.raises(UserError, match=message):
        judged_set(tmp_path, rows, {"q": dict.fromkeys(judged.split(), 1)})


def test_a_named_split_counts_what_it_lacks_as_never_found(tmp_path, caplog):
    rows = with_columns(split=["train", "test", "test"])
    data = judged_set(tmp_path, rows, {"q": {"7": 1, "8": 1, "9": 1}}, split="test")
    assert data.corpus["missing"] == 1 and "never found" in caplog.text
    assert data.score(Embeddings(torch.eye(2), torch.ones(2, dtype=bool), torch.ones(1, 2)))["map"] == 2 / 3


TEXTS = {"a": "a red one", "b": "blue", "c": "green there", "d": "one two " * 20 + "red"}
SEEDS = [*range(20), 3, 3]  # the last two are copies
GRADES = {
    "a": {"p3": 1, "p21": 3, "p7": 2, "p1": 0},
    "b": {f"p{number}": 1 + number % 3 for number in range(0, 20, 2)},
    "c": {"p19": 1, "gone": 2},
    "d": {"p18": 1},
}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A folder of images with no captions, the same as a table with captions, and the flags of their judgements."""
    folder = tmp_path_factory.mktemp("shop")
    (folder / "images").mkdir()
    for number, seed in enumerate(SEEDS):
        (folder / f"images/p{number}.png").write_bytes(tiny.png(tiny.picture(seed)))
    rows = (f"p{number},images/p{number}.png,photo {number},{seed},x\n" for number, seed in enumerate(SEEDS))
    (folder / "shop.csv").write_text("id,image,caption,seller,site\n" + "".join(rows))
    (folder / "queries.jsonl").write_text("\n".join(json.dumps({"_id": own, "text": TEXTS[own]}) for own in TEXTS))
    lines = (f"{query} 0 {own} {grade}\n" for query in GRADES for own, grade in GRADES[query].items())
    (folder / "qrels").write_text("".join(lines))
    return folder, ["--queries", folder / "queries.jsonl", "--qrels", folder / "qrels"]


def expected_of(model, numbers):
    """pytrec_eval's scores on these images alone. Those left out take their judgements with them."""
    images, texts = plain_embeddings(model, [tiny.picture(seed) for seed in range(20)], list(TEXTS.values()))
    ids = [f"p{number}" for number in numbers]
    grades = {query: {x: own[x] for x in own if x in [*ids, "gone"]} for query, own in GRADES.items()}
    grades = {query: own for query, own in grades.items() if any(own.values())}
    return trec_means(grades, dict(zip(TEXTS, texts, strict=True)), images[[SEEDS[x] for x in numbers]], ids)


def test_the_command_scores_a_folder_with_no_captions(cli, done, models, shop):
    folder, flags = shop
    flags = ["eval", "retrieval", *flags, "--data", folder / "images", "--model", models["clip"]]
    flags += ["--baseline", models["siglip"], "--micro-batch-size", 5]
    found = done(*flags)
    assert found["metrics"] == expected_of(models["clip"], range(22))
    assert found["baseline"] == expected_of(models["siglip"], range(22))
    assert found["intervals"].keys() == found["difference"].keys() == MEASURES.keys()
    assert found["corpus"] == {"documents": 22, "ids": "the image's stem", "missing": 1, "left_out": 0}
    _, out, err = cli(*flags)
    assert "Of 4 queries among 22 documents" in out and "No ε covers" in out and "too few queries" in out
    assert "'gone'" in err


def test_a_limit_leaves_out_the_other_images_judgements(models, shop):
    folder, (_, queries, _, qrels) = shop
    settings = {"model": models["clip"], "data": folder / "shop.csv", "queries": queries, "qrels": qrels}
    found = evaluate_model("retrieval", EvalConfig(**settings, eval_limit=12))
    assert found["metrics"] == expected_of(models["clip"], [*range(12), 20, 21])
    assert (found["n"], found["corpus"]["left_out"]) == (3, 5)


def test_trained_units_are_left_out_and_the_run_is_untouched(done, trainer, models, shop):
    folder, flags = shop
    data = {"data": folder / "shop.csv", "unit_column": "seller", "eval_fraction": 0.5, "by": "site"}
    model = trainer("clip", train=None, declared_units=10, batch_size=5, **data).train().model_folder
    files = {path: path.read_bytes() for path in model.parent.rglob("*") if path.is_file()}
    expected = expected_of(model, [number for number, seed in enumerate(SEEDS) if is_held_out(str(seed), 0.5)])
    of_run = done("eval", "retrieval", "--run", model.parent, "--baseline", models["clip"], *flags)
    of_model = done("eval", "retrieval", "--model", model, "--data", data["data"], "--unit-column", "seller", *flags)
    assert of_run["metrics"] == of_model["metrics"] == expected and of_run["corpus"]["left_out"] > 0
    assert "verdict" in of_run and "groups" not in of_run
    assert files == {path: path.read_bytes() for path in model.parent.rglob("*") if path.is_file()}


def test_two_processes_give_the_scores_of_one(done, models, shop, tmp_path):
    arguments = ["eval", "retrieval", *shop[1], "--data", shop[0] / "shop.csv", "--model", models["siglip"]]
    assert launching.finish(launching.start([*arguments, "--json"], tmp_path / "log", processes=2)) == [0, 0]
    printed = (tmp_path / "log.0").read_text()
    assert json.JSONDecoder().raw_decode(printed, printed.index("{"))[0] == done(*arguments)


def test_a_budget_is_refused_before_anything_is_spent(cli, done, models, shop, tmp_path):
    done("account", "open", tmp_path / "account", "--epsilon", 8)
    before = done("account", "show", tmp_path / "account")
    arguments = ["eval", "retrieval", *shop[1], "--data", shop[0] / "shop.csv", "--model", models["clip"]]
    paid = ["--account", tmp_path / "account"]
    for budget in (["--epsilon", 1], ["--epsilon", 1, *paid], ["--share", 0.1, *paid]):
        status, out, err = cli(*arguments, *budget)
        assert (status, out) == (2, "") and f"no budget covers. Drop {budget[0]}" in err
    assert done("account", "show", tmp_path / "account") == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("retrieval --queries q", "need both"),
        ("retrieval --id-column id", "need both"),
        ("retrieval --queries q --qrels r --by site", "--by groups images"),
        ("retrieval --queries q --qrels r --public-eval-data p", "has no judged queries"),
        ("zeroshot --queries q --qrels r", "are for `dpclip eval retrieval`"),
    ],
)
def test_flags_that_do_not_go_together(cli, arguments, message):
    status, _, err = cli("eval", *arguments.split(), "--data", "unread")
    assert status == 2 and message in err


def test_two_columns_that_may_hold_the_text_or_the_grade_are_refused(tmp_path):
    (both := tmp_path / "both.csv").write_text("query_id,query,sku,text,label,score\n1,red,A,a shoe,2,7\n")
    (clear := tmp_path / "queries.tsv").write_text("1\tred\n")
    for queries, names in ((both, "'text', 'query'"), (clear, "'score', 'label'")):
        with pytest.raises(UserError, match=names):
            Judgements.read(str(queries), str(both))
