"""Publishing a verified release to the Hub, in one commit, without replacing an unrelated model."""

import logging
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from time import sleep
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelCardData, ModelInfo, get_token
from huggingface_hub.errors import HFValidationError, OfflineModeIsEnabled, RepositoryNotFoundError
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, validate_repo_id

from dpclip.config.privacy import require_known
from dpclip.privacy.composition import Run
from dpclip.privacy.events import shortfall
from dpclip.release.record import FILE_NAME, Record, runs_of, same_unit
from dpclip.release.verify import Release, loadable, verify
from dpclip.utils.errors import Refusal, UserError, explaining, listing, refuse
from dpclip.utils.hub import status_of
from dpclip.utils.tables import table

logger = logging.getLogger(__name__)
_RETRY_SECONDS = (1, 5)  # the client retries uploads by itself, but not the commit or the calls before it
_CREATING = {"repo.write", "repo.content.write", "repo.contribute.write"}  # rights of a fine-grained token
_SET_BY_ADOPTION = {
    *("adopted", "epsilon", "delta", "accountant", "max_advantage"),
    *("account", "account_id", "account_orders", "account_per_unit"),
}
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write to {repo} (see the token settings)."


@dataclass(frozen=True)
class Pushed:
    """What a push sent, or would send."""

    repo: str
    private: bool
    files: dict[str, int]  # sizes in bytes
    commit_url: str | None  # None after a dry run

    def to_json(self) -> dict[str, Any]:
        """Return what `dpclip push --json` prints."""
        return {**asdict(self), "dry_run": self.commit_url is None}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Pushed":
        """Undo `to_json`."""
        return cls(values["repo"], values["private"], values["files"], values["commit_url"])

    def __str__(self) -> str:
        visibility = "private" if self.private else "PUBLIC"
        if self.commit_url is not None:
            return f"Pushed {len(self.files)} files to {self.repo}, which is {visibility}: {self.commit_url}"
        sizes = table(["file", "bytes"], [[name, f"{size:,}"] for name, size in self.files.items()])
        return f"{sizes}\n\nThese would go to {self.repo} ({visibility}). The Hub was not contacted."


def push(
    folder: str | Path, repo: str, public: bool = False, dry_run: bool = False, accept: Sequence[str] = ()
) -> Pushed:
    """Verify a release, and upload `privacy.json` and the files that it lists. A failed push can be repeated.

    Args:
        folder: The release.
        repo: A Hub id. The repository is created if it is new.
        public: Whether to create it public, or to push to an existing public one.
        dry_run: Whether only to verify and to list the files.
        accept: With "other-release", the push may replace an unrelated model.

    Returns:
        The repository, the files and the commit.
    """
    require_known(tuple(accept))
    _require_repo_id(repo)
    verified = verify(Path(folder))
    if verified.unlisted:
        logger.warning("Not part of the release, and not uploaded: %s.", listing(verified.unlisted))
    for gap in verified.not_covered:
        logger.warning("dpclip 0.1 did some or all of the training. %s", gap)
    paths = {name: verified.release.path_of(name) for name in [*verified.record["files"], FILE_NAME]}
    planned = Pushed(repo, not public, {name: path.stat().st_size for name, path in paths.items()}, None)
    if dry_run:
        return planned
    _require_token(repo)
    waits = list(_RETRY_SECONDS)
    while True:
        try:
            return _commit(planned, verified.record, paths, accept)
        except UserError:
            raise
        except Exception as error:  # the HTTP client's errors share no base class
            if not (waits and _is_transient(error)):
                flags = " --public" * public + " --accept other-release" * ("other-release" in accept)
                raise UserError(
                    f"The push to {repo} failed ({_gist(error)}). {_remedy(error, repo)} Nothing is lost: repeat it "
                    f"with `dpclip push {folder} --repo {repo}{flags}`."
                ) from error
            logger.warning("The push failed (%s). Trying again in %d s.", _gist(error), waits[0])
            sleep(waits.pop(0))


def _commit(planned: Pushed, stated: Record, paths: dict[str, Path], accept: Sequence[str]) -> Pushed:
    """Add the release, and delete what only the repository's earlier release had. No other file is ever deleted."""
    api = HfApi()
    public = not planned.private
    repo = api.create_repo(planned.repo, private=not public, exist_ok=True).repo_id
    info = _existing(api, repo, public)  # creating leaves an existing repository's visibility as it is
    if info is None:
        raise ConnectionError("the Hub does not show the new repository yet")
    remote = Release.on_hub(repo, info)
    replaced = _replaceable_files(remote, partial(_succeeds, stated), accept)
    others = set(remote.unlisted(stated))
    if foreign := loadable(others - replaced):
        raise UserError(
            f"{repo} holds {listing(foreign)}, which could be loaded as a part of this model. Delete that "
            "there, or name another repository."
        )
    additions = [CommitOperationAdd(name, path) for name, path in paths.items()]
    deletions = [CommitOperationDelete(name) for name in sorted(others & replaced)]
    message = f"Release at ε = {stated['epsilon']}, δ = {stated['delta']}"
    commit = api.create_commit(repo, [*additions, *deletions], commit_message=message, parent_commit=info.sha)
    if public and info.private:
        logger.warning("%s stays private: opening it would publish its whole history. Do that in its settings.", repo)
    return Pushed(repo, bool(info.private), planned.files, commit.commit_url)


def check_destination(
    repo: str,
    *,
    public: bool,
    accept: Sequence[str] = (),
    ancestors: Sequence[Record] = (),
    is_resumed: bool = False,
    licence: Mapping[str, str] | None = None,
) -> None:
    """Refuse, before training, what would make the push fail after it. It writes nothing to the Hub.

    The new release may replace one of its `ancestors`. If it `is_resumed`, one that is there may be its own.
    `licence` has the fields that its card will have.
    """
    _require_repo_id(repo)
    _require_token(repo)
    api = HfApi()
    try:
        account = api.whoami()
        token = account.get("auth", {}).get("accessToken", {})
        if token.get("role") == "read":
            raise UserError(f"The Hub token may only read. {_LOG_IN.format(repo=repo)}")
        repo = repo if "/" in repo else f"{account['name']}/{repo}"
        info = _existing(api, repo, public)
        if info:
            api.auth_check(repo, write=True)
        elif not _may_create(account, token, repo):
            raise UserError(f"The token may not write to {repo}, nor create it. {_LOG_IN.format(repo=repo)}")
        if info and not is_resumed:
            _replaceable_files(Release.on_hub(repo, info), partial(_includes, ancestors), accept)
        if licence:
            _require_valid(api, licence)
    except UserError:
        raise
    except OfflineModeIsEnabled as error:
        raise UserError("HF_HUB_OFFLINE is set, so the push would fail. Unset it, or drop --push-to-hub.") from error
    except Exception as error:
        if _is_denied(error):
            cause = f"The Hub refuses the token, so it may not write to {repo} ({_gist(error)})."
            raise UserError(f"{cause} {_LOG_IN.format(repo=repo)}") from error
        logger.warning("Cannot check %s now (%s). The push is tried after training.", repo, _gist(error))


def _require_valid(api: HfApi, licence: Mapping[str, Any]) -> None:
    """Ask what a commit will. Before huggingface_hub 2, `ModelCard.validate` passes over HF_ENDPOINT."""
    card = {"content": f"---\n{ModelCardData(**licence).to_yaml()}\n---\n", "repoType": "model"}
    answer = get_session().post(f"{api.endpoint}/api/validate-yaml", json=card, headers=build_hf_headers())
    if answer.status_code == 400:
        raise UserError(
            f"The Hub refuses the card's licence, {licence.get('license')!r} ({answer.text[:300]}). Name another with "
            "--license: without it, the card takes the base model's."
        )
    hf_raise_for_status(answer)


def _may_create(account: dict[str, Any], token: dict[str, Any], repo: str) -> bool:
    """The Hub has no call that asks this, so it goes by memberships or a token's scopes. Doubt lets the run go on."""
    owner = repo.partition("/")[0]
    if token.get("role") != "fineGrained":
        own = [account, *(org for org in account.get("orgs", ()) if org.get("roleInOrg") != "read")]
        return "orgs" not in account or any(each["name"].lower() == owner.lower() for each in own)
    rights = token["fineGrained"]
    covering = {"user": owner, "org": owner, "model": repo, "dataset": "", "space": ""}
    for entity in (scope["entity"] for scope in rights["scoped"] if _CREATING.intersection(scope["permissions"])):
        name = covering.get(entity["type"])
        if name is None or entity.get("name", name).lower() == name.lower():
            return True
    return bool(_CREATING.intersection(rights.get("global", ())))


def _require_repo_id(repo: str) -> None:
    with explaining(HFValidationError, f"{repo!r} is no Hub id", "Give one such as my-org/my-model."):
        validate_repo_id(repo)


def _require_token(repo: str) -> None:
    if not get_token():
        raise UserError(f"There is no Hub token. {_LOG_IN.format(repo=repo)}")


def _existing(api: HfApi, repo: str, public: bool) -> ModelInfo | None:
    try:
        info = api.model_info(repo)
    except RepositoryNotFoundError:
        return None
    if not info.private and not public:
        raise UserError(f"{repo} exists and is public. Add --public to publish there, or name another repository.")
    return info


def _replaceable_files(remote: Release, is_continued: Callable[[Record], bool], accept: Sequence[str]) -> set[str]:
    """Return the files of the repository's release. Refuse to replace a model that the new one does not continue."""
    earlier = remote.read_record() if FILE_NAME in remote.files else None
    reason = None
    if earlier and not is_continued(earlier):
        reason = (
            "a release that this one does not continue. That would stay in its history, and on the same units "
            "its ε would add to the one on the new card"
        )
    elif not earlier and (loaded := loadable(remote.files)):
        reason = f"a model that is no dpclip release ({listing(loaded[:5])}), which this one would replace"
    if reason:
        refuse([Refusal("other-release", f"{remote.name} holds {reason}. Name another repository.")], accept)
    return set(earlier["files"]) if earlier else set()


def _succeeds(new: Record, earlier: Record) -> bool:
    """Return whether a release is a descendant of an earlier one, a later checkpoint of its run, or the same."""
    runs = runs_of(new)
    if _includes(runs[:-1], earlier):
        return True
    step = new.get("checkpoint_step")
    earlier_step = earlier.get("checkpoint_step")
    is_later = earlier_step is not None and (step is None or step > earlier_step)
    return _includes(runs, earlier) and (is_later or _weights(new) == _weights(earlier))


def _includes(runs: Sequence[Record], release: Record) -> bool:
    """Return whether `runs` begin with those of `release`. A run has no name, so this goes by its plan and its N."""
    *ancestors, last = runs_of(release)
    if len(runs) <= len(ancestors) or not all(map(_agree, runs, ancestors)):
        return False
    same = runs[len(ancestors)]
    if not _agree(same, last, {"method", "units", "delta", "account_id"}):
        return False
    if not same_unit(same.get("unit_column"), last.get("unit_column")):
        return False
    before = Run.from_json(last).events
    after = Run.from_json(same).events
    may_have_spent_more = release.get("checkpoint_step") is not None
    return not shortfall(after, before) and (may_have_spent_more or not shortfall(before, after))


def _agree(first: Record, second: Record, fields: Set[str] | None = None) -> bool:
    """Compare two runs' records, in all `fields` by default. An account may have adopted the run between the two."""
    changed = _SET_BY_ADOPTION if first.get("adopted") != second.get("adopted") else ()
    return all(first.get(name) == second.get(name) for name in fields or {*first, *second} if name not in changed)


def _weights(release: Record) -> dict[str, str]:
    return {name: digest for name, digest in release["files"].items() if name.endswith(".safetensors")}


def _is_denied(error: Exception) -> bool:
    return status_of(error) in (401, 403)


def _is_transient(error: Exception) -> bool:
    if (status := status_of(error)) is not None:
        return status in (412, 429) or status >= 500  # 412: the repository has moved on from `parent_commit`
    return not isinstance(error, OfflineModeIsEnabled)


def _gist(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


def _remedy(error: Exception, repo: str) -> str:
    if _is_denied(error):
        return _LOG_IN.format(repo=repo)
    if status_of(error) == 400:
        return "If the Hub refuses the licence, `dpclip export RUN --license ID --output FOLDER` names another."
    return "Check the network connection, or wait a while."
