"""The manual's links, flags and API reference match the repository."""

import io
import json
import os
import re
import runpy
import shlex
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from urllib.parse import unquote

import pytest
import tiny
from markdown_it import MarkdownIt

from dpclip.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
HELP = ["--help-all", "--help"]  # a command with few flags has only the second
OURS = re.compile(r"\bdpclip (?:account )?[a-z]+\b|\b(?:recipes|eval)/\w+\.py")
OTHER_PROGRAMS = re.compile(r"\s*(?:accelerate|docker|git|pip|pytest|ruff|torchrun)\b|.*\b(?:benchmarks/|-m pytest)")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def tokens(page):
    for token in MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8")):
        yield token
        yield from token.children or ()


def anchors(page):
    """As GitHub makes them."""
    found, stream = set(), tokens(page)
    for token in stream:
        if token.type == "heading_open":
            title = "".join(child.content for child in next(stream).children)
            slug = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            found.add(next(name for name in (slug, *(f"{slug}-{n}" for n in range(1, 99))) if name not in found))
    return found


def broken_links(page):
    for token in tokens(page):
        target = unquote(token.attrs.get("href") or token.attrs.get("src") or "")
        if target and ":" not in target:
            name, _, anchor = target.partition("#")
            path = page.parent / name if name else page
            if not path.exists() or (anchor and anchor not in anchors(path)):
                yield target


def unknown_flags(page, flags):
    """A flag after a command must be that command's. One that stands alone may be any command's."""
    anywhere = set().union(*flags.values())
    if page.name == "results.md":  # its tables name the benchmarks' flags too
        anywhere |= {flag for path in ROOT.glob("benchmarks/*.py") for flag in FLAG.findall(path.read_text("utf-8"))}
    for token in tokens(page):
        if token.type == "text":
            yield from (flag for flag in FLAG.findall(token.content) if flag not in anywhere)
        elif token.type in ("fence", "code_block", "code_inline"):
            for line in token.content.replace("\\\n", " ").splitlines():
                commands = [found for found in OURS.finditer(line) if found[0] in flags]
                if commands:
                    name, rest = commands[0][0], line[commands[0].end() :]
                    yield from (f"{name} {flag}" for flag in FLAG.findall(rest) if flag not in flags[name])
                elif not OTHER_PROGRAMS.match(line):
                    yield from (flag for flag in FLAG.findall(line) if flag not in anywhere)


def help_of(function, *arguments, **options):
    with redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        function(*arguments, **options)
    return output.getvalue()


@pytest.fixture(scope="module")
def flags():
    """The flags that each command and script lists in its help."""
    helps = {"dpclip": help_of(main, ["--help"])}
    for name in re.findall(r"^ {4}([a-z]+)\b", helps["dpclip"], re.M):
        helps[f"dpclip {name}"] = help_of(main, [name, *HELP])
    for name in re.findall(r"^ {4}([a-z]+)\b", helps["dpclip account"], re.M):
        helps[f"dpclip account {name}"] = help_of(main, ["account", name, *HELP])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["script", *HELP])
        for path in (*ROOT.glob("recipes/*.py"), *ROOT.glob("eval/*.py")):
            helps[path.relative_to(ROOT).as_posix()] = help_of(runpy.run_path, str(path), run_name="__main__")
    listed = {name: re.findall(r"^  (-.*?)(?:  |$)", text, re.M) for name, text in helps.items()}
    return {name: set(FLAG.findall(" ".join(entries))) for name, entries in listed.items()}


@pytest.fixture(scope="module")
def make_api():
    return runpy.run_path(str(ROOT / "docs/make_api.py"))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "tests/README.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    assert not list(broken_links(page))


@each_page
def test_flags_exist(page, flags):
    assert not list(unknown_flags(page, flags))


def test_the_readme_links_to_every_page():
    linked = {token.attrs.get("href") for token in tokens(ROOT / "README.md")}
    assert {page.relative_to(ROOT).as_posix() for page in PAGES[1:]} <= linked


def test_faults_are_found(tmp_path, flags):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `ε` page\n\n[a](#the-ε-page) [b](#gone) [c](gone.md) ![d](gone.png) `--epsilon 8` `--epsilom` --bare\n"
        "```bash\ndpclip push m --repo r \\\n  --epsilon 8\npip install --no-deps .\n"
        "accelerate launch --num_processes 2 recipes/coco.py --resume --seeds 2\n```\n",
        encoding="utf-8",
    )
    assert list(broken_links(page)) == ["#gone", "gone.md", "gone.png"]
    wrong = ["--epsilom", "--bare", "dpclip push --epsilon", "recipes/coco.py --seeds"]
    assert list(unknown_flags(page, flags)) == wrong


def test_the_api_reference_is_current(make_api):
    page = make_api["page"]()
    assert " at 0x" not in page
    assert page == (ROOT / "docs/api.md").read_text(encoding="utf-8"), "run `python docs/make_api.py`"


def test_the_reference_shows_a_docstrings_sections_as_markdown(make_api):
    def clip():
        """Clip each term.

        Args:
            terms: One row
                for each unit.
            norm: The clip: C.

        Returns:
            The sum.

        Example:
            clip(terms, 1)
        """

    assert make_api["markdown"](clip) == (
        "Clip each term.\n\n**Args:**\n\n- `terms`: One row for each unit.\n- `norm`: The clip: C.\n\n"
        "**Returns:** The sum.\n\n```python\nclip(terms, 1)\n```"
    )


def test_the_manual_is_short():
    manual = [page for page in PAGES if page.name not in ("api.md", "CHANGELOG.md")]
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in manual) <= 18_000


@pytest.mark.parametrize("name", ["peft_config=", "callbacks="])
def test_the_manuals_short_scripts_run(name, models, parquet, tmp_path, monkeypatch, capsys):
    [script] = [t.content for t in tokens(ROOT / "docs/models.md") if t.type == "fence" and name in t.content]
    assert len(list(filter(None, script.splitlines()))) <= 10
    monkeypatch.chdir(tmp_path)
    Path("my-data").symlink_to(parquet)
    exec(script.replace("google/siglip-base-patch16-224", str(models["siglip"])), {})
    assert re.search(r"ε [=≤] (7\.9|8\.0)", capsys.readouterr().out)
    adapter = next(tmp_path.glob("runs/*/model/adapter/adapter_config.json")).read_text()
    assert ("fc2" in adapter) == (name == "peft_config=")


def test_the_readme_leads_from_own_data_to_scores_a_verified_model_and_a_search(models, tmp_path, monkeypatch, capsys):
    [block] = [t.content for t in tokens(ROOT / "README.md") if t.type == "fence" and "my-data/" in t.content]
    lines = [line for line in block.replace("\\\n", " ").splitlines() if re.search("runs/mine|index", line)]
    monkeypatch.chdir(tmp_path)
    Path("my-data").mkdir()
    tiny.dataset(60).add_column("patient", [row // 2 for row in range(60)]).to_parquet("my-data/train.parquet")
    results = []
    for words in (shlex.split(line, comments=True) for line in lines):
        script = next((word for word in words if word.endswith(".py")), "dpclip")
        flags = [*words[words.index(script) + 1 :], "--json"]
        flags += ["--model", str(models["clip"]), "--steps", "4"] if "recipes" in script else []
        monkeypatch.setattr(sys, "argv", [script, *flags])
        with pytest.raises(SystemExit, match="0"):
            sys.exit(main(flags)) if script == "dpclip" else runpy.run_path(str(ROOT / script), run_name="__main__")
        results.append(json.loads(capsys.readouterr().out))
    trained, scored, verified, reviewed, embedded, found = results
    assert embedded["rows"] == 60 and len(found["results"]) == 5
    assert reviewed["verified"] and reviewed["related"]["epsilon"] == verified["epsilon"]
    assert scored["metrics"] and scored["metrics"].items() <= trained["tuned"].items()
    assert scored["units"] < 15 and verified["unit"] == "patient"


def test_the_page_on_search_runs_and_all_of_its_ways_agree(trainer, done, tmp_path, monkeypatch, capsys):
    """Its code for pgvector runs if DPCLIP_TEST_POSTGRES names an empty database that has the extension."""
    monkeypatch.chdir(tmp_path)
    trainer("clip", output="runs/mine").train()
    Path("photos").mkdir()
    for number in range(9):
        tiny.picture(number).save(f"photos/{number}.jpg")
    Path("shop.csv").write_text("sku,price,image\n" + "".join(f"S{n},{n}.50,photos/{n}.jpg\n" for n in range(9)))
    Path("queries.txt").write_text("a red shoe\na hat\n")
    blocks = [token for token in tokens(ROOT / "docs/search.md") if token.type == "fence"]
    for line in "".join(block.content for block in blocks if block.info == "bash").splitlines():
        done(*shlex.split(line, comments=True)[1:])
    assert main(["search", "index.parquet", "--text", "a red shoe", "--top-k", "3", "--json"]) == 0
    best, names = [row["sku"] for row in json.loads(capsys.readouterr().out)["results"]], {}
    database = os.environ.get("DPCLIP_TEST_POSTGRES")
    for code in (block.content for block in blocks if block.info == "python"):
        if database or "psycopg" not in code:
            exec(code.replace("dbname=shop", str(database)), names)
    assert re.findall(r"S\d", capsys.readouterr().out) == [*best, best[0], *best]
    if database:
        with names["psycopg"].connect(database) as connection:
            query = "SELECT sku FROM shop ORDER BY embedding <#> %s::vector LIMIT 3", [str(names["query"][0].tolist())]
            assert [sku for (sku,) in connection.execute(*query)] == best
