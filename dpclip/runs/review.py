"""`dpclip review`: one page from which a privacy officer can decide on a release. It loads no model."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from dpclip.data.run_files import settings_of
from dpclip.privacy.advantage import advantage
from dpclip.privacy.composition import Guarantee, left_out
from dpclip.privacy.tradeoff import best_true_positive_rates
from dpclip.release import record
from dpclip.release.gaps import gaps
from dpclip.release.record import Record
from dpclip.release.verify import Verified, verify
from dpclip.runs import related, wording
from dpclip.runs.folder import RunFolder
from dpclip.runs.neighbours import run_of_release
from dpclip.runs.related import Related
from dpclip.runs.related_run import Member
from dpclip.utils import tables
from dpclip.utils.errors import UNREADABLE, UserError
from dpclip.utils.files import atomic_write
from dpclip.version import __version__

FORMAT_VERSION, FILE_NAME = 1, "review.html"
_ONE_IN = (1000, 100, 10)  # outsiders that a test wrongly flags


@dataclass(frozen=True)
class Review:
    """A page that was written. Printing it gives the gist."""

    page: Path
    verified: Verified | None
    fault: str | None  # what `verify` said in its place
    sha256: str | None  # of privacy.json, which has the hash of every other file
    related: Related

    def to_json(self) -> dict[str, Any]:
        """Return what `dpclip review --json` prints."""
        stated = self.verified.record if self.verified else {}
        values = {"format_version": FORMAT_VERSION, "page": str(self.page), "verified": bool(self.verified)}
        values |= {"fault": self.fault, "epsilon": stated.get("epsilon"), "delta": stated.get("delta")}
        return values | {"sha256": self.sha256, "related": self.related.to_json()}

    def __str__(self) -> str:
        gist = record.describe_guarantee(self.verified.record) if self.verified else f"DO NOT PUBLISH. {self.fault}"
        others = [str(self.related)] if self.verified else []
        return "\n\n".join([gist, *others, f"The page is private: {tables.printable(str(self.page))}"])


def review(run: str | Path) -> Review:
    """Write `private/review.html` for a finished run. A release that fails `verify` gets a page that says so.

    Args:
        run: The folder of a run of `train` or `prototypes`, its `model` folder, or an export in or beside it.
    """
    folder, model = _release_at(Path(run).expanduser().absolute())
    verified = fault = digest = None
    try:
        verified = verify(model)
    except UserError as error:
        fault = str(error)
    with suppress(OSError):
        digest = record.sha256(model / record.FILE_NAME)
    name = FILE_NAME if model == folder.model else f"review-{model.name}.html"
    found = Review(folder.private / name, verified, fault, digest, related.find(folder))
    text = _render(folder, model, found)
    with atomic_write(found.page) as draft:
        draft.write_text(text, encoding="utf-8", errors="replace")
    return found


def _release_at(path: Path) -> tuple[RunFolder, Path]:
    folder = RunFolder(path.parent if path.name == "model" and not RunFolder(path).private.is_dir() else path)
    if folder.private.is_dir() and folder.model.is_dir():
        return folder, folder.model
    if exporter := run_of_release(path):
        return exporter, path
    if folder.ledger.is_file():
        raise UserError(
            f"The run in {folder.root} has not finished, so it has no release to review. Finish it with --resume."
        )
    raise UserError(
        f"There is no run at {path}: a review needs both its model/ and its private/ folder. Give the --output of "
        "`dpclip train` or `dpclip prototypes`, or an export that lies in or beside that."
    )


def _render(folder: RunFolder, model: Path, found: Review) -> str:
    stated: Record = {}
    with suppress(UserError):  # `verify` has said why
        stated = record.read(model / record.FILE_NAME)
    result, values = _object_in(folder.result), dict[str, Any]()
    if any(result.get(name) != stated.get(name) for name in ("blend", "checkpoint_step")) and model != folder.model:
        result = {}  # its scores are of other weights
    if found.verified:
        runs = record.parse_runs(record.runs_of(stated))
        own = record.guarantee_of(record.runs_of(stated))
        assert own is not None
        together = found.related.guarantee
        is_more = together and (together.epsilon > own.epsilon or together.delta > own.delta)
        values = {"risk": _Risk.of(own), "all_risk": _Risk.of(together) if together and is_more else None}
        values |= {"gaps": [gap.plain.partition(". ") for gap in gaps(stated)], "runs": runs}
        values["uncovered"] = len(left_out(runs))
    scores, verdict = list[_Scores](), None
    with suppress(*UNREADABLE):
        scores += _scores(stated, result)
        verdict = wording.VERDICTS[result["assessment"]["verdict"]]
    page = _TEMPLATES.get_template("review.html.jinja").render(
        values,
        review=found,
        related=found.related,
        name=folder.root.resolve().name,
        stated=stated,
        accepted=_accepted(found.related.lineage),
        files=_files(model, found.verified),
        classes=_object_in(model / "classes.json").get("classes") if found.verified else None,
        scores=scores,
        score_names=[name for name in wording.SCORES if any(name in some.tuned for some in scores)],
        verdict=verdict,
        today=datetime.now(UTC).date(),
    )
    return page.lstrip()


def _object_in(path: Path) -> dict[str, Any]:
    with suppress(*UNREADABLE):
        return dict(json.loads(path.read_bytes()))
    return {}


class _Risk(NamedTuple):
    """Upper bounds on what any membership test achieves, as percentages that are rounded up."""

    found: list[float]  # of the units in the data, at each rate of `_ONE_IN`
    right: float  # of the guesses about a unit that a fair coin put in or left out

    @classmethod
    def of(cls, guarantee: Guarantee) -> "_Risk":
        rates = best_true_positive_rates(guarantee, [1 / number for number in _ONE_IN])
        *found, right = (math.ceil(round(1000 * rate, 6)) / 10 for rate in [*rates, (1 + advantage(guarantee)) / 2])
        return cls(found, right)


class _Accepted(NamedTuple):
    is_about_privacy: bool
    words: str
    code: str | None = None
    is_inherited: bool = False


def _accepted(lineage: Sequence[Member]) -> list[_Accepted]:
    """What was overruled in this run, which is the last, or in its ancestors. What bears on privacy is first."""
    found: dict[str, _Accepted] = {}
    for member in (member for member in lineage if member.folder):
        assert member.folder is not None
        settings, path = settings_of(member.folder.private), member.folder.private / "accepted.json"
        codes = settings.get("accept")
        if not isinstance(codes, list):
            words = "The settings are lost, or older than these checks, so the data may never have been checked."
            found["none"], codes = _Accepted(True, words, None, member is not lineage[-1]), []
        recorded = _object_in(path).get("accepted") if path.exists() else []
        if not isinstance(recorded, list):
            words = "The list of overruled checks cannot be read, so there may be more."
            found["lost"], recorded = _Accepted(True, words, None, member is not lineage[-1]), []
        for code in map(str, [*codes, *recorded]):
            meaning = wording.ACCEPTED.get(code, wording.UNKNOWN_CODE)
            found[f"--{code}"] = _Accepted(*meaning, code, member is not lineage[-1])
    return sorted(found.values(), key=lambda one: not one.is_about_privacy)


def _files(model: Path, verified: Verified | None) -> dict[str, int]:
    """The size of each file that `push` would send or, if it would refuse, of each that is there."""
    present = (path.relative_to(model).as_posix() for path in model.rglob("*") if path.is_file())
    names = [*verified.record["files"], record.FILE_NAME] if verified else present
    return {name: (model / name).stat().st_size for name in sorted(names)}


class _Scores(NamedTuple):
    title: str
    is_published: bool
    base: dict[str, str]
    tuned: dict[str, str]
    margin: int = 0  # for noisy scores, the furthest that an interval reaches, in points


def _scores(stated: Record, result: dict[str, Any]) -> Iterator[_Scores]:
    def shown(scores: dict[str, Any] | None, but: Sequence[str] = ()) -> dict[str, str]:
        return {name: tables.percent(value) for name, value in (scores or {}).items() if name not in but}

    published = stated.get("scores") or {}
    is_noisy = bool(published.get("noisy"))
    public = () if is_noisy else list(published.get("tuned", ()))
    if tuned := shown(result.get("tuned") or result.get("metrics"), public):
        yield _Scores("Test data, exact", False, shown(result.get("base") or result.get("zero_shot"), public), tuned)
    sets = {"Test data, with noise" if is_noisy else "Test data, declared public": published}
    for title, scores in (sets | {"Other public data": stated.get("public_set_scores") or {}}).items():
        if scores:
            margin = _margin(scores) if scores.get("noisy") else 0
            yield _Scores(title, True, shown(scores["base"]), shown(scores["tuned"]), margin)


def _margin(noisy: Record) -> int:
    sides = noisy["intervals"].items()
    return math.ceil(
        100 * max(abs(end - noisy[side][name]) for side, own in sides for name in own for end in own[name])
    )


def _user_text(value: object, most: int = 30) -> Markup:
    """Anyone's text, kept from turning its neighbours round and from taking the page past two sheets."""
    whole = tables.printable(str(value))
    short = whole if len(whole) <= most else f"{whole[: most // 2 - 1]}…{whole[-(most // 2) :]}"
    return Markup('<bdi class="user" title="{}" style="max-width:{}em">{}</bdi>').format(whole[:500], 0.7 * most, short)


_TEMPLATES = Environment(loader=PackageLoader("dpclip.runs", ""), autoescape=True, undefined=StrictUndefined)
_TEMPLATES.filters["user"] = _user_text
_TEMPLATES.tests["weights"] = lambda name: name.endswith((".safetensors", ".onnx", ".onnx_data"))
_TEMPLATES.globals |= {"one_in": _ONE_IN, "score_words": wording.SCORES, "obstacle_words": related.OBSTACLES}
_TEMPLATES.globals |= {"format_version": FORMAT_VERSION, "version": __version__}
_TEMPLATES.globals |= {"caveat": related.CAVEAT, "adoption_terms": record.ADOPTION_TERMS}
